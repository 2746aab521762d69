"""The back end for CUDA, which has a kernel for attention."""
