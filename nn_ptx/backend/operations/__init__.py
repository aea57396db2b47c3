"""What each of PyTorch's operators computes, in the terms of the compiler's graph."""

from . import (
    elementwise,
    indexing,
    lists,
    matmuls,
    movement,
    networks,
    reductions,
    sampling,
    windows,
)
from .table import (
    DTYPES,
    NAMESPACES,
    RULES,
    TYPES,
    RuntimeNumber,
    Site,
    UnsupportedError,
    decomposition_of,
    rule_of,
)
