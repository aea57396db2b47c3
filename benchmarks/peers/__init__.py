"""What we are compared with: the same work in PyTorch, in Numba and by hand."""
