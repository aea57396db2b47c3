"""The graph: index arithmetic, expressions for one element, and nodes that fill arrays."""
