"""Cuts a graph into kernels, and orders them."""
