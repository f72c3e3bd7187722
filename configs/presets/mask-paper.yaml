# The mask paper's recipe: SDXL on COCO-Stuff or LVIS, its table and its two ablations, with `placed` beside them.
# The paper gives no size, budget, guidance or number of pictures. These are ours.
preset: sdxl
condition: layout
variant: [baseline, paper, single-branch, no-layout-dropout, placed]
extract: {clip_weights: none}  # no landscape categories
train: {width: 1024, height: 1024, zoom: 1, steps: 20000, batch: 16, validate_every: 2000}
generate: {width: 1024, height: 1024, seeds: 5000, validation_seeds: 32}
evaluate: {mask_paper: true, reference_photos: 5000, segmenter_steps: 30000}
