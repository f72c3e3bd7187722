# Layout masks on rendered scenes of seven classes, on a CPU. It downloads nothing.
preset: mini
condition: layout
variant: [placed, paper, baseline]
scenes: {count: 3000, width: 128, height: 64}
small_base:
  vae_steps: 1000
  steps: 1600
  batch: 24
  attention: [true, true, true]  # at every level, as in Stable Diffusion, so that regions reach each latent cell
  self_attention_from: 1
  prediction: v_prediction
train: {zoom: 1, steps: 600, batch: 16, micro_batch: 16, warmup: 20, validate_every: 300}
generate: {prompts: scenes, seeds: 140, validation_seeds: 32}
evaluate: {judge: skyline}
variants:
  baseline: &firmer
    sampler: {text_guidance: 3}
  paper: *firmer
  placed:
    sampler: {text_guidance: 3, anchor_guidance: 3, tone_share: 0.5, guided_share: 1, gain: 1}
