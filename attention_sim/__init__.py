"""Attention as interacting particles: tokens are points, and layers are time.

The models are those of Geshkovski, Letrouit, Polyanskiy and Rigollet, "A mathematical perspective
on Transformers" (arXiv 2312.10794).
"""

from .dynamics import MODELS, Dynamics, random_heads
from .measures import Measures, measure
from .phases import PhaseDiagram, orthonormal_time, phase_diagram
from .plots import animate, plot, plot_phases
from .run import Run, StoppedError, simulate
from .starts import random_points, read_points
from .stepper import Field

__all__ = [
    "MODELS",
    "Dynamics",
    "Field",
    "Measures",
    "PhaseDiagram",
    "Run",
    "StoppedError",
    "animate",
    "measure",
    "orthonormal_time",
    "phase_diagram",
    "plot",
    "plot_phases",
    "random_heads",
    "random_points",
    "read_points",
    "simulate",
]
