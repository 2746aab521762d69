"""Architectures beyond timm's own."""
