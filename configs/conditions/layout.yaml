# What layout masks change in the variants. `paper` is the mask paper's method.
scenes: {objects: true}
variants:
  paper:
    adapter: {rank: 0, frequencies: 8, lora_rank: 0}
    recipe: {dropout: [0.01, 0.09, 0.09]}  # caption and layout each at 0.1, independently
    sampler: {joint: true}
  single-branch: {like: paper, adapter: {branch: concat}}
  no-layout-dropout: {like: paper, recipe: {dropout: [0, 0.1, 0]}}
  placed:
    adapter: {branch: decoupled, rank: 0, lora_rank: 16, places: [], outline: false, regions: true, latent_prior: true}
    recipe: {dropout: [0.01, 0.09, 0.09], even_share: 0, min_confidence: 0, partial_share: 0.15, learning_rate_scale: 1}
    sampler: {joint: true, prime: 1.5}
