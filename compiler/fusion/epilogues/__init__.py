"""Finds what can join a matmul's kernel, after its main loop."""
