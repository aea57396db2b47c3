"""Attention between particles, their motion, and statistics of their pairs."""
