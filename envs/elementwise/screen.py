"""Runs many candidate programs in one launch, through an interpreter made from the table."""

from collections.abc import Collection, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from ...grammar import Instruction, Kind
from ...grammar.code import ROWS
from ...grammar.lowering import SCRATCH, header, header_for
from ...ptx_kernels import render
from ...runtime import Device, DeviceArray, open_device
from ...runtime.device import usable_cores
from .probes import FLIP, LANES, Probes

_WARPS = 4
_THREADS = 2  # Its launches are short, and waking more would take longer than they do.
_RUN = 256  # statements for a warp, so that starting it hardly counts


def _cases(rows: Sequence[Instruction], usable: Collection[Instruction]) -> list[dict[str, Any]]:
    cases = []
    for row in rows:
        reads, writes = Kind.PREDICATE in row.sources, row.result == Kind.PREDICATE
        operands = {"a": "%operand0", "b": "%operand1", "c": "%condition" if reads else "%operand2"}
        ptx = Template(row.ptx).substitute(
            operands, table="%source3", d="%truth" if writes else "%value"
        )
        case = {"name": row.name, "ptx": ptx, "reads_predicate": reads, "writes_predicate": writes}
        unusable = {"ptx": "trap;", "reads_predicate": False, "writes_predicate": False}
        cases.append(case if row in usable else case | unusable)
    return cases


def screen_ptx(rows: Sequence[Instruction], usable: Collection[Instruction]) -> str:
    return render(
        Path(__file__).with_name("screen.ptx.jinja"),
        header=header_for(usable),
        cases=_cases(rows, usable),
        scratch=SCRATCH,
        rows=ROWS,
        warps=_WARPS,
        flip=FLIP,
    )


class Interpreter:
    """The screen's interpreter for searches that need every value, and not only a verdict.

    It always runs on the CPU device, because the host reads all that it writes.
    """

    def __init__(self, device: Device, rows: Sequence[Instruction]) -> None:
        threads = min(_THREADS, usable_cores())
        self._device = open_device("cpu", threads=threads) if device.is_gpu else device
        usable = [row for row in rows if row.arch <= self._device.arch]
        ptx = render(
            Path(__file__).with_name("interpreter.ptx.jinja"),
            header=header(self._device.arch),
            cases=_cases(rows, usable),
            scratch=SCRATCH,
        )
        self._kernel = self._device.load(ptx).kernel("interpret")

    def __call__(
        self, statements: np.ndarray, file: np.ndarray, bounds: np.ndarray | None = None
    ) -> None:
        """Runs unguarded statements on `file`, whose rows are registers.

        Those between two bounds run in order. Without bounds, none may read what another writes.
        """
        if not len(statements):
            return
        statements = np.ascontiguousarray(statements)
        if bounds is None:
            bounds = np.append(np.arange(0, len(statements), _RUN), len(statements))
        self._kernel(statements, bounds.astype(np.uint32), file, grid=len(bounds) - 1, block=LANES)


class Screen:
    def __init__(
        self, device: Device, rows: Sequence[Instruction], usable: Collection[Instruction]
    ) -> None:
        self.device = device
        self._module = device.load(screen_ptx(rows, usable))
        self._extend, self._screen = self._module.kernel("extend"), self._module.kernel("screen")

    def _here(self, host: np.ndarray) -> DeviceArray:
        """As a plain argument it would be copied back from a GPU as well."""
        dense = np.ascontiguousarray(host)
        return self.device.to_device(dense) if self.device.is_gpu else self.device.share(dense)

    def extend(self, statements: np.ndarray, owners: np.ndarray, files: DeviceArray) -> np.ndarray:
        """Runs each statement on its owner's register file, and returns the values written."""
        count, values = len(owners), np.empty((len(owners), LANES), np.uint32)
        arguments = (self._here(statements), self._here(owners.astype(np.uint32)), files, values)
        self._extend(*arguments, count, grid=-(-count // _WARPS), block=(LANES, _WARPS))
        return values

    def run(
        self, codes: np.ndarray, lengths: np.ndarray, choices: np.ndarray, probes: Probes
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs whole programs. `choices[program, output]` is the first and last register to try.

        Returns the best register and a mask of the probes that it passes, each of shape
        [program, output, warp of probes].
        """
        (count, longest, _), (inputs, _, windows) = codes.shape, probes
        outputs, groups = len(windows), inputs.shape[1] // LANES
        arrays = codes, lengths.astype(np.uint32), choices.astype(np.uint32), inputs, windows
        verdicts = self.device.empty((count, outputs, groups, 2), np.uint32)
        sizes, grid = (count, longest, len(inputs), outputs), (-(-count // _WARPS), groups)
        self._screen(*map(self._here, arrays), verdicts, *sizes, grid=grid, block=(LANES, _WARPS))
        found = np.asarray(verdicts)
        return found[..., 0], found[..., 1]
