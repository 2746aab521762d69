"""Finding where quantization hurts, and showing it."""
