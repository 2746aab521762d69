"""ONNX files whose quantized products run on integers."""
