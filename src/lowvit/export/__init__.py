"""The files that a model ships as."""
