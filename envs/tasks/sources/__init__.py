"""Tasks from a function in a `.cu` or a `.ptx` file, which is both reference and baseline."""
