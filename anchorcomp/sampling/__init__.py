"""Guided sampling from a base and an adapter."""
