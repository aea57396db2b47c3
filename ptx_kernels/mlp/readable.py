"""Launches the readable form: `train_step` and `update_weights`, and the forward pass alone."""

from pathlib import Path
from typing import Any

import numpy as np

from ...runtime import Device, DeviceArray
from ..templates import render
from .shape import MAX_WIDTHS, Job, Shape

_UNITS = 4  # that a warp takes at a time
_UNROLL, _SAMPLES = 4, 16  # loads in flight: inputs for each unit, and samples in the update
_UPDATE_THREADS = 128
_STEPS_IN_A_GRAPH = 20
_SCRATCH_FLOATS = 1 << 24


def readable_ptx(**options: Any) -> str:
    template = Path(__file__).with_name("readable.ptx.jinja")
    return render(
        template, units=_UNITS, unroll=_UNROLL, samples=_SAMPLES, max_widths=MAX_WIDTHS, **options
    )


def _threads(device: Device) -> int:
    # A GPU hides latency behind many warps. On the CPU each warp is only more to start.
    return 1024 if device.is_gpu else 64


class ReadableSteps:
    def __init__(self, job: Job) -> None:
        self._job, shape, device = job, job.shape, job.parameters.device
        softmax = job.loss == "cross-entropy"
        module = device.load(readable_ptx(name="train_step", training=True, softmax=softmax))
        train_step, update_weights = module.kernel("train_step"), module.kernel("update_weights")
        values = device.to_device(np.ones((job.batch, shape.row_length), np.float32))
        deltas, sample_losses = device.zeros(values.shape), device.zeros(job.batch)
        self._cursor = cursor = device.zeros(3, np.uint32)
        self.order = order = device.zeros(len(job.labels), np.uint32)
        self.losses = losses = device.zeros(job.max_steps)
        forward = (
            job.parameters,
            job.images,
            values,
            deltas,
            job.labels,
            order,
            cursor,
            sample_losses,
        )
        update = (
            job.parameters,
            values,
            deltas,
            cursor,
            sample_losses,
            losses,
            job.rate,
            job.batch,
        )
        grid = sum(shape.widths[1:]) + 1, min(max(shape.widths[:-1]) // _UPDATE_THREADS + 1, 64)
        self._in_a_graph = _STEPS_IN_A_GRAPH if device.is_gpu else 1

        def steps() -> None:
            for _ in range(self._in_a_graph):
                train_step(*forward, *shape.arguments, grid=job.batch, block=_threads(device))
                update_weights(*update, *shape.arguments, grid=grid, block=_UPDATE_THREADS)

        self._replay = device.graph(steps)

    def run(self, length: int) -> None:
        """Trains on the first `length` samples of `order`. Steps past their end do nothing."""
        self._cursor.write([0, length, 0])
        for _ in range(0, length, self._job.batch * self._in_a_graph):
            self._replay()


class Forward:
    """The network's outputs, for uint8 pixels, which it divides by 255."""

    def __init__(self, device: Device, shape: Shape) -> None:
        module = device.load(readable_ptx(name="forward", training=False, softmax=False))
        self._kernel, self._shape = module.kernel("forward"), shape

    def __call__(self, parameters: DeviceArray, samples: DeviceArray) -> DeviceArray:
        shape, device = self._shape, parameters.device
        rows = max(1, min(len(samples), _SCRATCH_FLOATS // shape.row_length))
        values = device.empty((rows, shape.row_length))
        results = device.empty((len(samples), shape.widths[-1]))
        for start in range(0, len(samples), rows):
            part, out = samples[start : start + rows], results[start : start + rows]
            self._kernel(
                parameters,
                part,
                values,
                out,
                *shape.arguments,
                grid=len(part),
                block=_threads(device),
            )
        return results
