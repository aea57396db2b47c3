"""Decides about a whole model at once: what to store, lay out, and take into epilogues."""
