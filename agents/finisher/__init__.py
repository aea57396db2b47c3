"""Ends a program by enumeration, and solves for the last instruction and its constants."""

from .finisher import Finisher

__all__ = ["Finisher"]
