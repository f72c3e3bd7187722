# FLUX.2 klein 4B with the residual adapter: training at about 512x512 pixels, generation at about 1024x1024.
# The steps and guidance in this preset and those built on it are each model's published values.
base: black-forest-labs/FLUX.2-klein-base-4B
train: {width: 672, height: 384, steps: 1000, learning_rate: 1.0e-3, warmup: 30, micro_batch: 2, shard_size: 250}
generate: {width: 1344, height: 768, batch: 1, validation_seeds: 1}
variants:
  baseline:
    sampler: {solver: native, steps: 50, text_guidance: 4}
  placed:
    adapter: {branch: residual, lora_rank: 0, sites: [0.8, 0.9]}
    recipe: {dropout: [0, 0, 0], noise_weight: 0, learning_rate_scale: 3}
    sampler: {solver: native, steps: 50, text_guidance: 4, anchor_guidance: 4, tone_share: 1}
