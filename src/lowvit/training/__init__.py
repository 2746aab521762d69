"""Labelling, training and evaluation."""
