"""Quantizers, the layers that use them, and conversion of stock models."""
