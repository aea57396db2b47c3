"""Estimates and measures how fast a program is, and races it against nvcc's code."""
