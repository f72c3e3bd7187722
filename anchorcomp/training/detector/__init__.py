"""Trains the packaged skyline network and evaluator head, and measures them against human labels."""
