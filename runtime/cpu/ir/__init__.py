"""Writes LLVM IR as text, with scalars that widen to vectors as they do in NumPy."""

from .builder import Builder, Record, Unit
from .values import F32, F64, I1, I8, I16, I32, I64, PTR, Type, Value, integer
