"""Kernels that train and run a multilayer perceptron with ReLU and biases."""

from .fused import FusedSteps, why_not_fused
from .inference import Inference
from .readable import Forward, ReadableSteps
from .shape import LOSSES, Job, Shape

__all__ = [
    "LOSSES",
    "Forward",
    "FusedSteps",
    "Inference",
    "Job",
    "ReadableSteps",
    "Shape",
    "why_not_fused",
]
