"""Blocks as graphs, and the check of each against eager mode."""
