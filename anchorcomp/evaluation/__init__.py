"""Evaluation: which images are generated (suites, protocols) and how they are scored (metrics, scoring)."""
