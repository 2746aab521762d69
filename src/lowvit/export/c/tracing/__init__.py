"""From one forward pass of a model to its steps."""
