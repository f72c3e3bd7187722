# The published recipe on Stable Diffusion 1.5, with its Tables 2 to 4 and `placed` beside them.
base: stable-diffusion-v1-5/stable-diffusion-v1-5
category: [mixed, mountain, forest, desert]
variant: [baseline, lora, concat, paper, placed]
category_variant: [paper]
extract: {detector: paper, fallback_category: forest}
train:
  width: 768
  height: 400
  steps: 10000
  scale_steps: true
  category_steps: 4000
  batch: 4
  learning_rate: 1.0e-4
  warmup: 500
  weight_decay: 0.01
  clip_norm: 1.0
  gradient_checkpointing: true
  caption_prefix: "RAW photo, photorealistic photograph of "
  caption_suffix: ", DSLR, sharp focus, natural lighting, 8K"
  validate_every: 500
  keep: best
generate:
  width: 1024
  height: 536
  prompts: photographic
  validation: paper
  validation_seeds: 4
  table3_seeds: 60
  table4_seeds: 100
variants:
  baseline:
    sampler: &photographic
      negative_prompt: >-
        painting, oil paint, watercolour, drawing, sketch, illustration, cartoon, anime, digital art,
        3d render, cgi, video game
  lora: {sampler: *photographic}
  concat: {sampler: *photographic}
  paper: {sampler: *photographic}
  placed: {sampler: *photographic}
