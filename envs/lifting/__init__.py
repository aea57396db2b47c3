"""Turns a function's PTX, or a traced NumPy reference, into a program in our language."""

from .emitter import MAX_LIFTED
from .lift import UNBOUNDED, Lifted, lift_body, lift_task

__all__ = ["MAX_LIFTED", "UNBOUNDED", "Lifted", "lift_body", "lift_task"]
