"""Reads a language model's reply, and makes PTX and launches of it."""
