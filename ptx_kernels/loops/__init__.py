"""The main loops of matmuls. `matmul`, `conv2d` and the compiler each fill in their slots."""

from .hopper import OPERATIONS
from .persistent import Persistent
from .staged import Multiply, Pipeline, Term

ROUTINES = {x.__name__.lower(): x for x in (Multiply, Persistent, Pipeline, *OPERATIONS)}

__all__ = ["ROUTINES", "Multiply", "Persistent", "Pipeline", "Term"]
