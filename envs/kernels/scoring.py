"""Scores finished drafts on a few results of the task, at small sizes."""

from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from ...grammar.kernels import Affine, Kernel, Loop, Place, Statement
from ...grammar.kernels.opcodes import OPCODES
from ...ptx_kernels.launching import load_kernel
from ...runtime import Device
from ...runtime.comparison import errors
from ...runtime.hard_data import within
from ..tasks.kernel_task import KernelTask, Sizes
from ..tasks.types import TaskError
from .drafts import CONSTANTS, COORDINATES, REGISTERS, WRITTEN, Draft, Rules

_PROBES, _COPIES = 32, 16
_CONSTANTS = (*CONSTANTS, -np.inf, np.inf)
_LOAD, _ENTER, _REPEAT, _FINISH = range(4)
_ROWS = tuple(
    (
        Template(OPCODES[name].ptx).substitute({x: f"%{x}" for x in "dabc"}),
        len(OPCODES[name].types) - 1,
    )
    for name in WRITTEN
)


class Score(NamedTuple):
    reward: float
    kernel: Kernel | None  # if it is right on the probes


class _Probes:
    """Single results of some cases, with what they should be."""

    def __init__(
        self,
        task: KernelTask,
        sizes: Sizes,
        cases: Sequence[Sequence[np.ndarray]],
        device: Device,
        rng: np.random.Generator,
    ) -> None:
        self.data = device.to_device(np.concatenate([x.ravel() for case in cases for x in case]))
        shape, copies = task.shape(next(iter(task.outputs)), sizes), np.arange(_PROBES) % _COPIES
        probes = np.zeros((_PROBES, 1 + COORDINATES), np.uint32)
        probes[:, 0] = copies * sum(x.size for x in cases[0])
        probes[:, 1 : 1 + len(shape)] = rng.integers(shape or 1, size=(_PROBES, len(shape)))
        results = [task.expected(case, sizes) for case in cases]
        places = [tuple(probe[1 : 1 + len(shape)]) for probe in probes]
        self.places = device.to_device(probes)
        self.targets = np.array(
            [[x[place] for x in results[n]] for n, place in zip(copies, places, strict=True)]
        ).T
        self.tolerances = np.array([task.tolerance(x) for x in self.targets])[:, None]

    def passed_by(self, values: np.ndarray) -> np.ndarray:
        """For each draft, output and register."""
        return errors(values, self.targets[:, None]).max(-1) <= self.tolerances


class Screen:
    def __init__(self, rules: Rules, device: Device, rng: np.random.Generator) -> None:
        self.rules, self.device, task = rules, device, rules.task
        self._sizes = sizes = task.other_sizes(5, 7, 6, 4)
        cases = [task.draw(rng, sizes, 1 + copy % 2) for copy in range(_COPIES)]
        counts = [x.size for x in cases[0]]
        self._starts = dict(zip(task.inputs, np.cumsum([0, *counts]).tolist(), strict=False))
        self._normal = normal = _Probes(task, sizes, cases, device, rng)
        if not np.isfinite(normal.targets).all():
            raise TaskError(
                "the writer needs a reference that is finite on normally distributed inputs; "
                "`ranges` narrows them"
            )
        if (abs(normal.targets) <= normal.tolerances).all(1).any() and normal.targets.any():
            raise TaskError("the tolerance is so loose that zeros would pass")
        signed = [
            [
                within((abs(x) + 2) * (-1) ** (copy >> n % 4), task.limits[n])
                for n, x in enumerate(case)
            ]
            for copy, case in enumerate(cases)
        ]
        self._one_signed = _Probes(task, sizes, signed, device, np.random.default_rng(0))
        self._loads: dict[Place, list[int]] = {}
        template = Path(__file__).with_name("screen.ptx.jinja")
        self._kernel = load_kernel(
            device, template, rows=_ROWS, registers=REGISTERS, constants=_CONSTANTS
        )

    def _load(self, statement: Statement) -> list[int]:
        element, rank = statement.places[1], len(self.rules.grid)
        if element not in self._loads:
            offset = Affine()
            for subscript, size in zip(
                element.subscripts, self.rules.task.shape(element.name, self._sizes), strict=True
            ):
                offset = offset * size + subscript.given(self._sizes)
            factors = [offset[f"I{n}"] * (n < rank) for n in range(COORDINATES)]
            start = self._starts[element.name] + offset.constant
            self._loads[element] = [start, *factors, offset[f"I{rank}"], 0]
        return self._loads[element]

    def _encode(self, body: Sequence[Loop | Statement]) -> list[int]:
        words = []
        for item in body:
            if isinstance(item, Loop):
                words += [_ENTER, item.count(self._sizes), *[0] * 6]
                words += [*self._encode(item.body), _REPEAT, *[0] * 7]
            elif item.opcode == "LDG":
                words += [_LOAD, int(item.places[0].name[1:]), *self._load(item)]
            else:
                slots = [
                    int(x.name[1:]) if isinstance(x, Place) else REGISTERS + _CONSTANTS.index(x)
                    for x in item.operands
                ]
                words += [_FINISH + 1 + WRITTEN.index(item.opcode), *slots, *[0] * (7 - len(slots))]
        return words

    def _run(self, codes: np.ndarray, probes: _Probes) -> np.ndarray:
        results = self.device.empty((len(codes), 1, REGISTERS, _PROBES))
        arrays = self.device.to_device(codes), probes.places, probes.data, results
        self._kernel(*arrays, codes.shape[1] // 8, grid=len(codes), block=_PROBES)
        return results.numpy().astype(float)

    def __call__(self, drafts: Sequence[Draft]) -> list[Score]:
        """Every register counts as a possible output, and not only the last."""
        length = 2 * self.rules.max_instructions + 4
        codes = np.full((len(drafts), 8 * length), _FINISH, np.int32)
        hidden = np.ones((len(drafts), REGISTERS), bool)
        for row, draft in enumerate(drafts):
            words = self._encode(draft.body)
            codes[row, : len(words)] = words
            hidden[row, [int(x[1:]) for x in draft.visible]] = False
        values, targets = self._run(codes, self._normal), self._normal.targets[:, None]
        right = self._normal.passed_by(values) & ~hidden[:, None]
        if (hopeful := right.any((1, 2))).any():
            right[hopeful] &= self._one_signed.passed_by(
                self._run(codes[hopeful], self._one_signed)
            )
        with np.errstate(all="ignore"):
            unexplained = ((values - targets) ** 2).sum(-1) / (targets**2).sum(-1)
            # Each halving of the squared error is worth as much as the last.
            closeness = np.nan_to_num(-np.log2(unexplained.clip(2.0**-8, 1)) / 9) * ~hidden[:, None]
        scores = []
        for draft, passes, near in zip(drafts, right, closeness.max(-1).mean(-1), strict=True):
            if passes.any(1).all():
                kernel = draft.kernel([f"R{n}" for n in passes.argmax(1)])
                scores.append(Score(2 + 8 / (8 + len(kernel.statements)), kernel))
            else:
                scores.append(Score(float(near), None))
        return scores
