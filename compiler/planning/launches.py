"""A kernel as a step of a plan."""

from typing import Any, NamedTuple

from ...grammar.kernels import Kernel
from ...runtime.tensor_maps import TensorMap
from ..graph.nodes import Node


class Launch(NamedTuple):
    kernel: Kernel
    arrays: list[Node]
    operations: list[str]
    schedule: str
    bytes_moved: int
    subject: Any  # what the agent was shown when it made the choice that led to this kernel
    maps: tuple[tuple[Node, TensorMap], ...] = ()  # its first arguments
    multiplications: int = 0  # of a product
    precision: str = ""
