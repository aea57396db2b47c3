"""Compiles `flex_attention` into attention's kernels."""

from . import lowering, padding
from .calls import take_flex_attention
