"""Models as other libraries save them, on disk or on the hub."""
