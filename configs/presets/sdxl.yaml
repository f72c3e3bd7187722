# Stable Diffusion XL with our recipe, at its megapixel and its usual guidance.
base: stabilityai/stable-diffusion-xl-base-1.0
train: {width: 1344, height: 704, micro_batch: 2, gradient_checkpointing: true}
generate: {width: 1344, height: 704, batch: 2}
variants:
  baseline: &usual
    sampler: {text_guidance: 5}
  lora: *usual
  concat: *usual
  paper: *usual
  placed:
    sampler: {text_guidance: 5, anchor_guidance: 5}
