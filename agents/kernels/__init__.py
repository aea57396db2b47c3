"""Searches that write whole kernels, and that tune them."""

from .run import KernelReport, check_kernel_options, train_kernel

__all__ = ["KernelReport", "check_kernel_options", "train_kernel"]
