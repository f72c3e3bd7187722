# What a subject's box changes in the variants. Photos without a clear horizon have subjects too.
scenes: {objects: true}
generate: {shape_seeds: 0}
variants:
  placed:
    adapter: {branch: decoupled, rank: 16, lora_rank: 16, latent_prior: true}
    recipe: {even_share: 0.5, balance: 0, dropout: [0.05, 0.05, 0.05], partial_share: 0.2, learning_rate_scale: 1}
    sampler: {prime: 1.5}
