"""A folder of C that runs a model on its own kernels. docs/c.md describes it."""
