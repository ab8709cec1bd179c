"""Fills of single tensors, by the kernels."""
