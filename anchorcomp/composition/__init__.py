"""Composition types and region rasterisation. No weights."""
