"""A teacher's stored predictions."""
