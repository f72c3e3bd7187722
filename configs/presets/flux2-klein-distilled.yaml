# The distilled FLUX.2 klein 4B: four steps of one pass each.
preset: flux2-klein
base: black-forest-labs/FLUX.2-klein-4B
variants:
  baseline:
    sampler: {steps: 4, text_guidance: 1}
  placed:
    sampler: {steps: 4, text_guidance: 1, anchor_guidance: 1, gain: 1.5}  # the gain replaces CFG
