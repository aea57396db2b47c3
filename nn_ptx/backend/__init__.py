"""The `torch.compile` backend. Nothing else in the package imports PyTorch's private modules."""

from .entry import compile_graph
from .explaining import Explanation, explain
from .options import FallbackWarning, Options, RecompileWarning, UnverifiedWarning
from .running.kernels import IndexOutOfRangeError

__all__ = [
    "Explanation",
    "FallbackWarning",
    "IndexOutOfRangeError",
    "Options",
    "RecompileWarning",
    "UnverifiedWarning",
    "compile_graph",
    "explain",
]
