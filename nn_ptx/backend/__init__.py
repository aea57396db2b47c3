"""The `torch.compile` backend. Nothing else in the package imports PyTorch's private modules."""

from .versions import naming_versions

with naming_versions():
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
