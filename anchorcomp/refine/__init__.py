"""Inference with the refiner: a second adapter that doubles an image's size and preserves its composition."""
