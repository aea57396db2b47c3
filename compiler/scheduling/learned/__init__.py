"""Choices as menus of numbers, and the learned agent that picks from them. It runs in NumPy."""
