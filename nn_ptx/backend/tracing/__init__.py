"""From PyTorch's graph to the compiler's."""
