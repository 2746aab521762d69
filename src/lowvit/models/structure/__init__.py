"""What a model is made of, read from one forward pass."""
