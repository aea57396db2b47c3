"""Searches that write whole kernels, and that tune them."""

from .report import KernelReport
from .run import check_kernel_options, train_kernel

__all__ = ["KernelReport", "check_kernel_options", "train_kernel"]
