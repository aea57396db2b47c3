"""Stage 4: writes each scheduled region as a kernel in the kernel language."""
