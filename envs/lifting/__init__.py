"""Turns a function's PTX, or a traced NumPy reference, into a program in our language."""
