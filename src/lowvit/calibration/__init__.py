"""Choosing steps, and adjusting weights, before any training."""
