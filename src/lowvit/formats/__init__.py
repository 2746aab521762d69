"""Every file that holds a model."""
