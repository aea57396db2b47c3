"""Measures what each instruction costs on a card, for searches that run without it."""

import math
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from ...files import FileError, Format
from ...grammar import TABLE, Instruction, Kind
from ...grammar.lowering import SCRATCH, header_for
from ...ptx_kernels import render
from ...runtime import Device, DeviceError, open_device

COSTS = Format("ptxgym-costs", 1)
BLOCK, REPEATS = 256, 64
_ROUNDS, _WARP, _SCHEDULERS = 500, 32, 4
_FOLDED = 0.9  # A scheduler issues one instruction a cycle, so below this ptxas has removed some.


def repeating(row: Instruction) -> str:
    compares = row.result == Kind.PREDICATE
    snippets = [
        Template(row.immediate_ptx or row.ptx).substitute(
            a=f"%x{(at + 3) % 8}",
            b=f"%x{(at + 5) % 8}",
            c="%given" if Kind.PREDICATE in row.sources else f"%x{at % 8}",
            table="0xe8",
            d="%truth" if compares else "%new",
        )
        for at in range(REPEATS)
    ]
    template = Path(__file__).with_name("calibration.ptx.jinja")
    shared = {"header": header_for([row]), "scratch": SCRATCH, "block": BLOCK}
    return render(template, snippets=snippets, compares=compares, **shared)


def calibrate(device: str | Device = "cuda") -> dict[str, Any]:
    """Cycles a warp for each instruction. One that ptxas folds away keeps the table's cost."""
    device = open_device("cuda" if device == "auto" else device)
    if not device.is_gpu:
        raise DeviceError("calibrate measures a card, and so needs a GPU")
    data = device.to_device(np.random.default_rng(0).random((2 * BLOCK, 8), np.float32))
    blocks = device.resident_threads // BLOCK
    issued = _ROUNDS * REPEATS * blocks * BLOCK / _WARP / _SCHEDULERS

    def cycles(row: Instruction) -> float:
        kernel = device.load(repeating(row)).kernel("repeat")
        grid = blocks * device.multiprocessors
        seconds = device.time(lambda: kernel(data, _ROUNDS, grid=grid, block=BLOCK), 5)
        return min(seconds) * device.hertz / issued

    rows = [row for row in TABLE if row.arch <= device.arch]
    measured = {row.name: cycles(row) for row in rows}
    for row in rows:
        measured[row.name] -= measured["SEL"] * (row.result == Kind.PREDICATE)
    costs = {name: round(x, 1) for name, x in measured.items() if x >= _FOLDED}
    folded = [name for name in measured if name not in costs]
    return {"device": device.name, "arch": device.arch, "costs": costs, "folded": folded}


def read_costs(path: Path) -> tuple[dict[str, float], int]:
    """The costs, and the architecture that they were measured on."""
    fields = COSTS.read_json(path)
    costs, arch = fields.get("costs"), fields.get("arch")
    if not (isinstance(costs, dict) and isinstance(arch, int)):
        raise FileError(f"{path} is damaged: it needs costs and an arch")
    for name, cost in costs.items():
        if name not in {row.name for row in TABLE}:
            raise FileError(f"{path} gives a cost for {name[:40]!r}, which is no opcode")
        if not isinstance(cost, int | float) or not 0 < cost < math.inf:
            raise FileError(f"{path}: the cost of {name} must be a positive number")
    return costs, arch
