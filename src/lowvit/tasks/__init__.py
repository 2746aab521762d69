"""What a model's outputs mean: its loss, its scores, and how a prediction is shown."""
