"""The small base model that is trained on an experiment's photos."""
