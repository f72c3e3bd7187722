# What `anchorcomp fit` changes in the preset of a base's family.
variant: [placed]
extract: {clip_weights: none, require_captions: false}
train:
  steps: 240
  batch: 8
  learning_rate: 3.0e-3
  warmup: 10
  checkpoint_every: 40
  validate_every: 40
  early_stopping: 3
  keep: last  # a few validation images cannot rank the steps
  tracker: none
generate: {seeds: 4, validation_seeds: 4}
variants:
  placed:
    recipe: {min_confidence: 0.3, preserve_ground: 0.95}
