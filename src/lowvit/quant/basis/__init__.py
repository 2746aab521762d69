"""The rotated basis that a model computes in, and the way back to the float model's."""
