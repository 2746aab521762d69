"""The command line of the original VVTQ code."""
