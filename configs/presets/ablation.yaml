# `placed`, and `attention` with and without each ingredient. Give base= the base directory of a finished `mini`.
preset: mini
variant: [placed, attention, one-token, level, 16-frequencies, all-blocks, centre-crops, plain-timesteps,
          unprimed, unguided, free-tone]
train: {steps: 300, batch: 16, micro_batch: 16, warmup: 20, keep: last}
generate: {seeds: 24, shape_seeds: 0, targets: [0.2, 0.4, 0.6, 0.8], validation_seeds: 1, batch: 12}
variants:
  one-token: {like: attention, adapter: {places: [], outline: false}}
  level: {like: attention, adapter: {outline: false}}
  16-frequencies: {like: attention, adapter: {frequencies: 16}}
  all-blocks: {like: attention, adapter: {blocks: [down, mid, up]}}
  centre-crops: {like: attention, recipe: {crop: centre, even_share: 0}}
  plain-timesteps: {like: attention, recipe: {high_noise: 1, noise_weight: 0}}
  unprimed: {like: attention, sampler: {prime: 0}}
  unguided: {like: attention, sampler: {anchor_guidance: 1}}
  free-tone: {like: attention, sampler: {tone_share: 1}}
