"""Metrics. A new per-image metric is one function, named by `evaluate.metrics` (see `custom`)."""
