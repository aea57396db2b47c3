"""`convert` and `swap_operation`: the compiler, for inference and with a choice of convolution."""

from .conversion import convert
from .swapping import swap_operation, where_possible
