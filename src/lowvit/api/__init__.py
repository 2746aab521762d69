"""The Python functions that stand for a whole command, or for a part of its loop."""
