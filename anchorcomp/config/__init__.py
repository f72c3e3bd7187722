"""Typed settings, and how they are loaded from presets, files and the command line."""
