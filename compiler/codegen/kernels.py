"""A kernel as a step of a plan."""

from typing import Any, NamedTuple

from ...grammar.kernels import Kernel
from ...runtime.tensor_maps import TensorMap
from ..graph.nodes import Node

_SHORT_BYTES, _SHORT_MULTIPLICATIONS = 48e6, 4e9  # about ten times a launch's gap on an H100


class Launch(NamedTuple):
    kernel: Kernel
    arrays: list[Node]
    operations: list[str]
    schedule: str
    bytes_moved: int
    subject: Any  # what the agent was shown when it made the choice that led to this kernel
    maps: tuple[tuple[Node, TensorMap], ...] = ()  # its first arguments
    multiplications: int = 0  # of a matmul
    precision: str = ""

    @property
    def device(self) -> str:
        return self.arrays[-1].device

    @property
    def is_short(self) -> bool:
        """Whether the gap before it counts beside its own time."""
        return self.bytes_moved < _SHORT_BYTES and self.multiplications < _SHORT_MULTIPLICATIONS


def arrays_of(step: list[Launch] | Node) -> list[Node]:
    """Of kernels that share a launch, or of a call."""
    if isinstance(step, list):
        return [x for part in step for x in part.arrays]
    return [*(view.node.memory for view in step.views), *filter(None, step.detail.results)]
