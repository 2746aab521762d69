"""Rotations that fold into the weights, and mixers that run with the model. Both spread outliers."""
