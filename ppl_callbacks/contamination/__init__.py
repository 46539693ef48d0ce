"""Overlap with training data, membership scores and canaries."""
