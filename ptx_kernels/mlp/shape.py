"""A network's sizes, and what both forms of training work on."""

import itertools
import math
import numbers
from dataclasses import dataclass

import numpy as np

from ...runtime import DeviceArray
from ...runtime.checks import check_choice

LOSSES = ("cross-entropy", "mse")
MAX_WIDTHS = 256
MAX_FLOATS = 1 << 29  # in the parameters, or in a batch's activations: indices are 32 bits


@dataclass(frozen=True)
class Shape:
    widths: tuple[int, ...]

    def __post_init__(self) -> None:
        whole = all(isinstance(width, numbers.Integral) and width > 0 for width in self.widths)
        if not whole or not 2 <= len(self.widths) <= MAX_WIDTHS:
            raise ValueError(f"layers must be 2 to {MAX_WIDTHS} positive widths, not {self.widths}")
        if self.parameters > MAX_FLOATS:
            raise ValueError(f"the layers have more than the limit of {MAX_FLOATS:,} parameters")

    @property
    def layers(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each."""
        return list(itertools.pairwise(self.widths))

    @property
    def parameters(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in self.layers)

    @property
    def row_length(self) -> int:
        """The floats for one sample: each layer with a 1 behind it, padded to whole cache lines."""
        return -(-(sum(self.widths) + len(self.widths)) // 32) * 32

    @property
    def arguments(self) -> tuple[int, int, bytes]:
        widths = np.array(self.widths, np.uint32).tobytes().ljust(4 * MAX_WIDTHS, b"\0")
        return self.row_length, len(self.layers), widths


def check_step(loss: str, rate: float) -> None:
    check_choice("loss", loss, LOSSES)
    if not 0 < rate < math.inf or rate > float(np.finfo(np.float32).max):
        raise ValueError(f"the learning rate must be a positive float32, not {rate!r}")


@dataclass(frozen=True)
class Job:
    shape: Shape
    parameters: DeviceArray
    images: DeviceArray  # [n, inputs] of uint8
    labels: DeviceArray  # [n] of uint32
    batch: int
    rate: float
    loss: str

    def __post_init__(self) -> None:
        check_step(self.loss, self.rate)
        largest = MAX_FLOATS // self.shape.row_length
        if not isinstance(self.batch, numbers.Integral) or not 1 <= self.batch <= largest:
            raise ValueError(f"the batch size must be from 1 to {largest:,}, not {self.batch!r}")

    @property
    def max_steps(self) -> int:
        return -(-len(self.labels) // self.batch)
