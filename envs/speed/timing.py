"""Measures a program's throughput and latency, and shows that every evaluation really ran."""

import collections
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...grammar import Body
from ...grammar.lowering import apply_kernel
from ...ptx_kernels import render
from ...runtime import Device, LaunchError
from ...runtime.isolated import Guarded, Result
from ...runtime.toolchain import ToolError, assemble, disassemble
from ..checking.verifier import Verifier
from ..tasks.inputs import random_inputs

EVALUATIONS = 32  # in each round, so that the loop's own instructions hardly count
_BLOCK, _REGISTER_FILE = 256, 1 << 16
_WARP_LANES, _SCHEDULERS, _MANY_WORDS = 32, 4, 9
_TARGET_SECONDS = 2e-3
_LATENCY_ROUNDS = 2000
_STREAMED_BYTES = 512 << 20  # ten times an H100's cache


class TimingError(LaunchError):
    """The timing loop did not do the work that it should have."""


@dataclass(frozen=True)
class Timing:
    seconds: float  # for one evaluation, with the whole card at work: the median
    spread: float  # from the fastest run to the slowest, over the median
    occupancy: float
    doubling: float  # the time for twice the rounds, over the time for these


class Interval(NamedTuple):
    seconds: float  # for one evaluation: the median
    spread: float

    @classmethod
    def of(cls, seconds: list[float], evaluations: int) -> "Interval":
        median = statistics.median(seconds)
        return cls(median / evaluations, (max(seconds) - min(seconds)) / median)


def input_sets(inputs: int) -> int:
    return {1: 8, 2: 4, 3: 4, 4: 2}.get(inputs, 2)


def harness(body: Body, resident: int, evaluations: int = EVALUATIONS) -> str:
    """Many words would not fit in the registers of all `resident` threads, so they get fewer."""
    resident = min(resident, 1024) if body.inputs + body.outputs > _MANY_WORDS else resident
    shape = {"block": _BLOCK, "blocks": resident // _BLOCK, "sets": input_sets(body.inputs)}
    return render(
        Path(__file__).with_name("timing.ptx.jinja"), body=body, evaluations=evaluations, **shape
    )


def cycles_of(seconds: float, device: Device) -> float:
    """For a warp on one scheduler, from the time of one evaluation with the whole card at work."""
    return seconds * device.hertz * _WARP_LANES * _SCHEDULERS * device.multiprocessors


class BodyTimer:
    """Times bodies for a verifier's task, on its GPU and in its worker."""

    def __init__(self, verifier: Verifier) -> None:
        self.worker, device, task = verifier.worker, verifier.device, verifier.task
        self._arch, self._resident = device.arch, device.resident_threads
        self._threads = device.multiprocessors * self._resident // _BLOCK * _BLOCK
        self._sets = input_sets(len(task.inputs))
        words = random_inputs(task, np.random.default_rng(0), self._sets * self._threads)
        self._inputs = words.reshape(len(task.inputs), self._sets, self._threads)

    def harness(self, body: Body) -> str:
        return harness(body, self._resident)

    def _race(self, rounds: int, feedback: int = 0, repeats: int = 0) -> Result:
        arrays = Guarded(self._inputs), Guarded(np.zeros(self._threads, np.uint32))
        return self.worker.launch(
            [*arrays, rounds, feedback], self._threads // _BLOCK, _BLOCK, repeats
        )

    def time(self, body: Body) -> Timing:
        self.worker.load(self.harness(body), "race")
        rounds = 1 + int(64 * _TARGET_SECONDS / min(self._race(64, repeats=3).seconds))
        once, twice = self._race(rounds, repeats=15), self._race(2 * rounds, repeats=5)
        doubling = statistics.median(twice.seconds) / statistics.median(once.seconds)
        if doubling < 1.5:
            raise TimingError(
                f"twice the work took {doubling:.2f} times as long, so some was removed"
            )
        return Timing(
            *Interval.of(once.seconds, rounds * EVALUATIONS * self._threads),
            min(1.0, _REGISTER_FILE / (-(-once.registers // 8) * 8 * self._resident)),
            doubling,
        )

    def latency(self, body: Body) -> Interval:
        """One warp alone runs the loop, in which each evaluation waits for the one before."""
        self.worker.load(self.harness(body), "race")
        arrays = Guarded(self._inputs[..., :_BLOCK].copy()), Guarded(np.zeros(_BLOCK, np.uint32))
        seconds = self.worker.launch([*arrays, _LATENCY_ROUNDS, 0], 1, 32, 15).seconds
        return Interval.of(seconds, _LATENCY_ROUNDS * EVALUATIONS)

    def streaming(self, body: Body, count: int) -> str:
        template = Path(__file__).with_name("stream.ptx.jinja")
        return render(template, body=body, count=count, block=_BLOCK)

    def stream(self, body: Body) -> Interval:
        """The time an element in a kernel that reads its inputs from memory, and writes it."""
        blocks = _STREAMED_BYTES // (body.inputs + body.outputs) // (16 * _BLOCK)
        self.worker.load(self.streaming(body, 4 * _BLOCK * blocks), "stream")
        samples = Guarded(self._inputs.reshape(body.inputs, -1)[:, : 4 * _BLOCK].copy())
        self.worker.launch([samples, 1], blocks, _BLOCK)
        seconds = self.worker.launch([samples, 0], blocks, _BLOCK, 15).seconds
        return Interval.of(seconds, 4 * _BLOCK * blocks)

    def check_chain(self, body: Body, harness: str | None = None) -> None:
        """Turns the feedback on, and repeats the loop's work with a launch for each evaluation."""
        feedback, result = np.uint32(0x00FFFFFF), np.zeros(_BLOCK, np.uint32)
        self.worker.load(harness or self.harness(body), "race")
        looped = self._race(2, int(feedback)).arrays[1][:_BLOCK]
        self.worker.load(apply_kernel(body), "apply")
        for evaluation in range(2 * EVALUATIONS):
            inputs = self._inputs[:, evaluation % self._sets, :_BLOCK] ^ result & feedback
            arrays = map(Guarded, [*inputs, *np.zeros((body.outputs, _BLOCK), np.uint32)])
            outputs = self.worker.launch([*arrays, _BLOCK], 1, _BLOCK).arrays[body.inputs :]
            result = np.bitwise_xor.reduce(outputs)
        if not np.array_equal(looped, result):
            raise TimingError(
                "the timing loop gives another result than its evaluations one by one"
            )

    def machine_code(self, body: Body) -> dict[str, float] | None:
        """The machine instructions in the loop, for each evaluation. None without the toolkit."""
        try:
            listing = disassemble(assemble(self.harness(body), self._arch))
        except ToolError:
            return None
        loops = [
            listing[listing.index(jump[1] + ":") : jump.end()]
            for jump in re.finditer(r"BRA(?:\.U !?UP\d,)? `\((\.L\w+)\)", listing)
        ]
        opcodes = re.findall(r"\*/\s+(?:@!?U?P\d )?(MUFU\.\w+|[A-Z]\w+)", max(loops, key=len))
        return {name: count / EVALUATIONS for name, count in collections.Counter(opcodes).items()}
