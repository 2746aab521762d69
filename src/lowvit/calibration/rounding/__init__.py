"""Rounding weights by what their errors cost."""
