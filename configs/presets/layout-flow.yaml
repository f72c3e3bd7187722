# `layout` with a small flow-matching transformer as its base. Add condition=subject for subjects.
preset: layout
variant: [placed]
scenes: {count: 1500}
small_base: {family: z-image, steps: 1000, batch: 16}
variants:
  baseline:
    sampler: {solver: native, steps: 12}
  placed:
    adapter: {branch: residual, lora_rank: 0}
    recipe: {dropout: [0, 0, 0], noise_weight: 0, learning_rate_scale: 3}
    sampler: {solver: native}
