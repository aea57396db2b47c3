"""Starts from a right program, such as a user's lifted function, and improves it piece by piece."""
