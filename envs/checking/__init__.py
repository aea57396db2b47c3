"""Decides whether a compiled program or kernel is right, and gives the verdict."""
