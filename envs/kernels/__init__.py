"""The environments in which kernels over whole arrays are written and tuned."""
