"""Stage 1: an immutable graph of nodes, each of which computes arrays from index expressions."""
