"""Attention between particles, their motion, and statistics of their pairs."""

from .attention import add_attention
from .motion import Stage, add_advance, draw_noise
from .pairs import Pairs

__all__ = ["Pairs", "Stage", "add_advance", "add_attention", "draw_noise"]
