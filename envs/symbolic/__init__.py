"""Runs PTX on symbols. Proofs, lifting and a function's reads and writes all start from this."""

from .elementwise import Unrolled, unroll, unroll_body
from .values import Unsupported, Value

__all__ = ["Unrolled", "Unsupported", "Value", "unroll", "unroll_body"]
