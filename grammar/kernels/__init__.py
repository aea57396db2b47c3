"""The language of whole kernels: its programs, checks, rewrites and lowering."""

from .checks import check
from .lowering import Lowered, lower_kernel
from .parsing import parse_kernel
from .program import Affine, Kernel, Loop, Place, Shapes, Statement

__all__ = [
    "Affine",
    "Kernel",
    "Loop",
    "Lowered",
    "Place",
    "Shapes",
    "Statement",
    "check",
    "lower_kernel",
    "parse_kernel",
]
