# The experiment of `paper` on the small base. The paper's metrics read its pictures resized to 1024x536.
preset: mini
category: [mixed, mountain, forest, desert]
variant: [baseline, lora, concat, paper, placed]
category_variant: [paper]
extract: {detector: paper, fallback_category: forest}
train:
  balance: 0
  steps: 400
  batch: 16
  micro_batch: 16
  scale_steps: true
  category_steps: 160  # 40% of the mixed model's steps, as in `paper`
  validate_every: 50
  keep: best
generate: {seeds: 8, validation: paper, validation_seeds: 4, table3_seeds: 60, table4_seeds: 100}
