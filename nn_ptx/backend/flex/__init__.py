"""Compiles `flex_attention` into attention's kernels."""

from . import lowering as lowering
from . import padding as padding
from .calls import take_flex_attention

__all__ = ["take_flex_attention"]
