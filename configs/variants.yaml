# How each variant departs from the paper, whose values are the defaults in anchorcomp/config/variants.py.
generate: {shape_seeds: 12}
variants:
  baseline:
    adapter: {branch: none, lora_rank: 0}
  lora:
    adapter: {branch: none}
  concat:
    adapter: {branch: concat}
  paper: {}
  placed:
    adapter:
      branch: residual
      lora_rank: 0
      sites: [0, 0.4, 0.7, 1]
      places: [-0.35, -0.12, -0.04, 0.04, 0.12, 0.35]
      outline: true
      latent_prior: false
      frequencies: 4  # this key and the next two apply to the decoupled branch
      blocks: [up]
      lora_dropout: 0
    recipe:
      crop: random
      even_share: 1
      balance: 1
      min_confidence: 0.6
      high_noise: 2.5
      noise_weight: 0.75
      dropout: [0, 0, 0]  # the bare base is the unconditional model
      learning_rate_scale: 3
    sampler: {solver: sde-dpm++, spacing: trailing, steps: 12, anchor_guidance: 7.5, tone_share: 0.15}
    request: []
  attention:
    like: placed
    adapter: {branch: decoupled, lora_rank: 16, latent_prior: true}
    recipe: {dropout: [0.05, 0.05, 0.05], learning_rate_scale: 1}
    sampler: {guided_share: 1, gain: 1, prime: 1.5}
  residual:  # differs from `placed` for the conditions that keep the decoupled branch
    like: placed
    adapter: {branch: residual, lora_rank: 0}
    recipe: {dropout: [0, 0, 0], learning_rate_scale: 3}
