"""Attention over each slice's tokens by its position, forward and backward."""
