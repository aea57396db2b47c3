"""Writes a matmul or a convolution whose operands arrive by TMA."""
