"""Compares training and generation at equal quality, on the trained base of an experiment."""
