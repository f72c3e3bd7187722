# Stable Diffusion 1.5 with our recipe: every default.
