"""Compiles a PTX kernel into a native function that runs one warp."""
