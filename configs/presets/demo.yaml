# `mini` on scenes that we render, cut to a few minutes. It downloads nothing.
preset: mini
scenes: {count: 800}
small_base: {vae_steps: 500, steps: 900, batch: 16, prediction: v_prediction}
train: {steps: 200, batch: 16, micro_batch: 16, warmup: 10, validate_every: 100}
generate: {prompts: scenes, seeds: 8, validation_seeds: 2}
evaluate: {judge: skyline}
