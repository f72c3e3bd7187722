# FLUX.1 dev, which takes text_guidance as an input and makes one pass a step.
preset: flux2-klein
base: black-forest-labs/FLUX.1-dev
variants:
  baseline:
    sampler: {steps: 28, text_guidance: 3.5}
  placed:
    sampler: {steps: 28, text_guidance: 3.5, anchor_guidance: 3.5, gain: 1.5}  # the gain replaces CFG
