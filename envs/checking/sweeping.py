"""Compares a program with a function's own PTX on the device, which can try billions of inputs."""

import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...grammar import Body
from ...grammar.lowering import common_header
from ...grammar.ptx import parse_ptx
from ...ptx_kernels import render
from ...runtime import Device
from ...runtime.isolated import Guarded, Isolated
from ..tasks.task import Task
from ..tasks.types import Field, FloatType

_BLOCK, _WORST = 256, 64
_LAUNCH_SECONDS = 0.25


class Place(NamedTuple):
    """Where a field goes in the inputs, and which bits of the counter choose its value."""

    input: int
    shift: int
    field: Field
    first_bit: int
    bits: int


class Stretch(NamedTuple):
    worst: np.ndarray  # the inputs with the largest differences
    agrees: bool  # whether all were within the tolerance
    count: int  # of the inputs so far  # pyright: ignore[reportIncompatibleMethodOverride]
    is_all: bool


def _places(task: Task) -> list[Place]:
    places, first_bit = [], 0
    for index, type_ in enumerate(task.inputs):
        for at, field in enumerate(type_.fields):
            places.append(Place(index, 16 * at, field, first_bit, (field.count - 1).bit_length()))
            first_bit += places[-1].bits
    return places


def _beside(body: Body, other: Body) -> Body:
    """The body with its functions and variables renamed, and a header for both."""
    module = parse_ptx(body.header, bodies=False)
    own = [*module.functions, *(x.name for x in module.variables)]
    names = re.compile(rf"(?<![\w$%.])({'|'.join(map(re.escape, own)) or '(?!)'})(?![\w$])")
    text, header = (names.sub(r"\1_ours", x) for x in (body.text, body.header))
    rest = re.sub(r"\.(version|target|address_size|file)\b.*", "", f"{header}\n{other.header}")
    return Body(text, body.inputs, body.outputs, common_header(body.header, other.header) + rest)


def sweep(
    task: Task, body: Body, device: Device, worker: Isolated, seconds: float, salt: int
) -> Iterator[Stretch]:
    """Tries every input if there are at most 2^32, in an order that covers them evenly.

    Otherwise it tries 2^32, among which each single input has every value. It stops early if all
    would take more than `seconds`.
    """
    assert task.origin
    places, threads = _places(task), 1 << (18 if device.is_gpu else 12)
    bits = sum(x.bits for x in places)
    ours = _beside(body, task.origin.body)
    outputs = [x if isinstance(x, FloatType) else None for x in task.outputs]
    shape = {"places": places, "complete": bits <= 32, "threads": threads, "block": _BLOCK}
    limits = {x: f"0d{np.float64(getattr(task, x)).view(np.uint64):016x}" for x in ("atol", "rtol")}
    template = Path(__file__).with_name("sweep.ptx.jinja")
    bodies = {"ours": ours, "theirs": task.origin.body, "outputs": outputs}
    worker.load(render(template, tolerant=task.is_tolerant, **bodies, **shape, **limits), "sweep")
    end, size = max(threads, 1 << min(bits, 32)), math.prod(x.field.count for x in places)
    done, rounds, begun = 0, 1, time.monotonic()
    while done < end:
        rounds, started = min(rounds, (end - done) // threads), time.monotonic()
        arrays = np.zeros((len(task.inputs), threads), np.uint32), np.zeros(threads, np.float64)
        arguments = [*map(Guarded, arrays), done, rounds, salt]
        words, errors = worker.launch(arguments, threads // _BLOCK, _BLOCK).arrays
        done, now = done + rounds * threads, time.monotonic()
        worst = np.ascontiguousarray(words[:, np.argsort(errors)[-_WORST:]])
        count = min(done, size) if done == end else done * min(size, end) // end
        yield Stretch(worst, bool(np.isfinite(errors).all()), count, done == end and bits <= 32)
        left = (end - done) / (rounds * threads) * (now - started)
        is_slow = now - started > _LAUNCH_SECONDS
        if now - begun > seconds or is_slow and now - begun + left > seconds:
            return
        rounds *= 4 if now - started < _LAUNCH_SECONDS else 1
