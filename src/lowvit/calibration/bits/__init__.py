"""Where a model's bits go, and how few will do."""
