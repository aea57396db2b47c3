"""The syntax of PTX. What its instructions mean is the CPU device's business."""

from .parser import parse_ptx
from .syntax import PtxError
