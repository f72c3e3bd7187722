# Trains the small base on your photos, then adapters for it, on a CPU.
base: small
variant: [placed, paper]
train:
  width: 128
  height: 64
  balance: 0.5
  steps: 400
  batch: 16
  micro_batch: 16
  learning_rate: 3.0e-3
  warmup: 10
  checkpoint_every: 200
  validate_every: 200
generate: {width: 128, height: 64, prompts: words, seeds: 44, validation_seeds: 8, batch: 14, shard_size: 154}
variants:  # the small base burns at the 7.5 that suits Stable Diffusion
  baseline: &gentle
    sampler: {text_guidance: 2}
  lora: *gentle
  concat: *gentle
  paper: *gentle
  placed:
    sampler: {text_guidance: 2, anchor_guidance: 2, guided_share: 0.6, gain: 1.5}  # the gain makes up for it
