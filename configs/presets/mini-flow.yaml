# `mini` with a small flow-matching transformer as its base, saved as a Z-Image pipeline.
preset: mini
variant: [placed, baseline]
small_base: {family: z-image, steps: 2000, batch: 24}
train: {steps: 500, validate_every: 250}
variants:
  baseline:
    sampler: {solver: native, steps: 12}
  placed:
    adapter: {branch: residual, lora_rank: 0}
    recipe: {dropout: [0, 0, 0], noise_weight: 0, learning_rate_scale: 3}
    sampler: {solver: native, anchor_guidance: 3.5, guided_share: 0.5}
