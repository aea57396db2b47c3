"""Compiles a graph once for a bucket of sizes, which its kernels take as arguments."""
