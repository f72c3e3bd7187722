"""Training of adapters, the small base, the refiner, the segmenter and the detectors."""
