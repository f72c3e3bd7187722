"""Measurements of accuracy, speed and fault tolerance. None of them is a test."""
