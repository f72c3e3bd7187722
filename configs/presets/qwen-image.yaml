# Qwen-Image. Its transformer alone takes 41 GB in bf16.
preset: flux2-klein
base: Qwen/Qwen-Image
offload: model
variants:
  baseline:
    sampler: {steps: 50, text_guidance: 4}
  placed:
    sampler: {steps: 50, text_guidance: 4, anchor_guidance: 4}
