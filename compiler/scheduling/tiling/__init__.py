"""The tilings of a matmul: which can be built, what they load, and how long each takes."""
