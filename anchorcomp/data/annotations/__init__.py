"""Layouts and subjects: where they come from, and how an experiment stores them."""
