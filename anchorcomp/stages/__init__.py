"""The stages of an experiment. Each plans its tasks without loading a model, and runs one task at a time."""
