"""The operators that take several nodes, written once for the backend and the environments."""
