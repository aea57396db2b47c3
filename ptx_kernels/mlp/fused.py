"""Launches the fused form: many steps in one launch, with a block for each hidden unit."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...runtime import Device
from ..templates import render
from .shape import Job, Shape

_THREADS, _BATCH, _MAX_CLASSES, _MAX_INPUTS, _MAX_HIDDEN = 512, 64, 15, 1024, 256


@dataclass(frozen=True)
class FusedLayout:
    """The sizes are compiled in, because they fix the layout of shared memory."""

    inputs: int
    hidden: int
    classes: int

    @property
    def rows(self) -> int:
        """The hidden units, with zeros up to a multiple of 8."""
        return -(-self.hidden // 8) * 8

    @property
    def first(self) -> dict[str, int]:
        """Where each array starts among the parameters."""
        sizes = [self.hidden * self.inputs, self.hidden, self.classes * self.hidden]
        return dict(zip(["b1", "w2", "b2"], itertools.accumulate(sizes), strict=True))

    @property
    def at(self) -> dict[str, int]:
        """Where each array starts in shared memory, in bytes."""
        floats = {"pixels": 2 * _BATCH * self.inputs // 4, "w": self.inputs, "w2": 16 * self.rows}
        floats |= {"partial": 8 * self.classes * _BATCH, "delta2": (self.classes + 1) * _BATCH}
        floats |= {"h": _BATCH, "delta1": _BATCH, "column": 16, "b2": 16, "b1": 4}
        starts = itertools.accumulate(floats.values(), initial=0)
        return {name: 4 * start for name, start in zip([*floats, "end"], starts, strict=True)}

    def ptx(self, softmax: bool) -> str:
        return render(Path(__file__).with_name("fused.ptx.jinja"), k=self, softmax=softmax)


def why_not_fused(device: Device, shape: Shape, batch: int) -> str:
    """What the fused form needs and does not get, or "" if it fits."""
    if len(shape.widths) != 3:
        return "exactly one hidden layer"
    layout = FusedLayout(*shape.widths)
    resident = min(device.multiprocessors, _MAX_HIDDEN) if device.is_gpu else _MAX_HIDDEN
    needs = {
        "sm_80 or later": device.arch >= 80,
        f"a batch of at most {_BATCH}": batch <= _BATCH,
        f"at most {_MAX_CLASSES} classes": layout.classes <= _MAX_CLASSES,
        f"a multiple of 16 inputs, up to {_MAX_INPUTS}": layout.inputs
        in range(0, _MAX_INPUTS + 1, 16),
        f"at most {resident} hidden units on this device": layout.hidden <= resident,
        f"{layout.at['end']:,} bytes of shared memory": layout.at["end"] <= device.max_shared,
    }
    return next((need for need, met in needs.items() if not met), "")


class FusedSteps:
    def __init__(self, job: Job) -> None:
        self._job, device = job, job.parameters.device
        if need := why_not_fused(device, job.shape, job.batch):
            raise ValueError(f"the fused form needs {need}")
        self._layout = layout = FusedLayout(*job.shape.widths)
        self._kernel = device.load(layout.ptx(job.loss == "cross-entropy")).kernel("train_fused")
        self._exchange = device.zeros((2, layout.rows, _BATCH + 16))
        self._arrivals = device.zeros(1, np.uint32)
        self.order = device.zeros(len(job.labels), np.uint32)
        self.losses = device.zeros(job.max_steps)

    def run(self, length: int) -> None:
        """Trains on the first `length` samples of `order`, of which there must be at least one."""
        job, layout = self._job, self._layout
        self._arrivals.write(0)
        self._kernel(
            *(job.parameters, job.images, job.labels, self.order, self._exchange, self._arrivals),
            *(self.losses, job.rate, job.batch, length),
            grid=layout.hidden,
            block=_THREADS,
            shared=layout.at["end"],
        )
