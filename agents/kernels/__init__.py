"""Searches that write whole kernels, and that tune them."""
