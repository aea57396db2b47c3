"""`Compile-v0`: generated graphs, the choices in each, and their times on a device."""
