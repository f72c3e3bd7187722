"""Rendered landscape scenes with exact labels."""
