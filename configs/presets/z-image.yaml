# Z-Image. Its pipeline's guidance_scale of 5 is a CFG scale of 6.
preset: flux2-klein
base: Tongyi-MAI/Z-Image
variants:
  baseline:
    sampler: {steps: 50, text_guidance: 6}
  placed:
    sampler: {steps: 50, text_guidance: 6, anchor_guidance: 6}
