"""The adapter, its file format and its injection into a denoiser."""
