"""Recognises attention that was written out, and other chains of two matmuls."""
