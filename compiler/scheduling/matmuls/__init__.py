"""Turns matmuls into regions."""
