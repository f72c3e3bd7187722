# Z-Image-Turbo: eight steps of one pass each.
preset: flux2-klein
base: Tongyi-MAI/Z-Image-Turbo
variants:
  baseline:
    sampler: {steps: 8, text_guidance: 1}
  placed:
    sampler: {steps: 8, text_guidance: 1, anchor_guidance: 1, gain: 1.5}  # the gain replaces CFG
