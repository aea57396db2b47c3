"""Writes attention's kernels, in the staged loop or with TMA."""
