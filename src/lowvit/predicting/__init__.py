"""From photos to a model's answers."""
