"""The `torch.compile` backend. Nothing else in the package imports PyTorch's private modules."""

from ..tensors import without_collection
from .versions import naming_versions

# Importing makes many objects and no garbage, and each full collection walks all of PyTorch's.
with naming_versions(), without_collection():
    from ...compiler.executable.loading import IndexOutOfRangeError
    from .entry import compile_graph
    from .explaining import Explanation, explain
    from .options import FallbackWarning, Options, RecompileWarning, UnverifiedWarning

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
