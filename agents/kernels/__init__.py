"""Searches that write whole kernels, and that tune them."""

from .run import OPTIONS, KernelReport, train_kernel

__all__ = ["OPTIONS", "KernelReport", "train_kernel"]
