"""Loads, runs, replays and times a compiled graph on PyTorch's tensors."""
