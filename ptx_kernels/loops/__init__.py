"""The parts of main loops, which `matmul`, `conv2d` and the compiler share."""

from .hopper import OPERATIONS
from .staged import Multiply, Pipeline, Term

ROUTINES = {x.__name__.lower(): x for x in (Multiply, Pipeline, *OPERATIONS)}
