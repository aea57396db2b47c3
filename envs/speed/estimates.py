"""Estimates a body's cycles without a GPU, from the machine code that ptxas makes of its race.

An instruction is 16 bytes, and its low nine bits name its operation. The numbers below are the same
from sm_75 to sm_120, as nvdisasm shows them.
"""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...grammar import Body
from ...runtime.toolchain import assemble
from ..tasks.guards import branching
from ..tasks.task import Task
from . import costs
from .costs import Load, total
from .timing import EVALUATIONS, harness, input_sets

_LDG, _LDC, _STG, _BRA, _CALLS = 0x181, 0x182, 0x186, 0x147, (0x143, 0x144)
_FLOAT_TESTS = (0x009, 0x00A, 0x00B, 0x033, 0x034)
_MEMORY = Load(1.13, special=4)
_LOADS = {
    **dict.fromkeys((0x020, 0x021, 0x023), costs.FLOAT),  # FMUL, FADD, FFMA
    **dict.fromkeys((0x024, 0x026, 0x036), costs.PRODUCT),  # IMAD, IDP, VIADD
    **dict.fromkeys((0x025, 0x027), costs.WIDE_PRODUCT),
    **dict.fromkeys((0x030, 0x031, 0x032), costs.HALVES),
    **dict.fromkeys((0x035, 0x028, 0x029, 0x02A, 0x02B), costs.HALVES_BESIDE),  # and doubles
    **dict.fromkeys((0x100, 0x101, *range(0x104, 0x10A), *range(0x110, 0x114)), costs.SPECIAL),
    **dict.fromkeys((0x180, _LDG, 0x183, 0x185, 0x187), _MEMORY),
}
_SLOW_PATH = total([costs.INTEGER.times(2), costs.CONTROL.times(2)])  # the lines around a call
_WARP, _LONG = 32, 100


class Estimate(NamedTuple):
    cycles: float
    branches: bool  # Both sides of a branch are counted, and a loop once.
    float_tests: float  # comparisons, minima and maxima of floats, in one evaluation
    jumps: float = 0  # branch instructions in one evaluation, those around calls included


def _load(operation: int) -> Load:
    return _LOADS.get(operation, costs.INTEGER if operation < 0x80 else costs.CONTROL)


def estimate(body: Body, arch: int, lookups: Sequence[int] = (), controls: int = 0) -> Estimate:
    """`lookups` has the entries that each load from constant memory chooses among.

    Such a load takes eight cycles for each different address in the warp. `controls` is a number of
    control instructions to add. Raises `ToolError` without ptxas.
    """
    from elftools.elf.elffile import ELFFile  # It takes a tenth of a second, and few runs need it.

    evaluations = EVALUATIONS if body.text.count(";") < _LONG else EVALUATIONS // 4
    cubin = assemble(harness(body, 1024, evaluations), arch)
    section = ELFFile(io.BytesIO(cubin)).get_section_by_name(".text.race")
    assert section is not None
    operations = np.frombuffer(section.data(), "<u2")[::8] & 0x1FF
    # The loop stands between the loads of the inputs and the store of the result.
    loads = np.flatnonzero(operations == _LDG)[: input_sets(body.inputs) * body.inputs]
    loop = operations[loads.max(initial=0) + 1 : np.flatnonzero(operations == _STG)[0]].tolist()
    calls = sum(map(loop.count, _CALLS))
    load = total([*map(_load, loop), _SLOW_PATH.times(-calls)]).times(1 / evaluations)
    load = total([load, costs.CONTROL.times(controls)])
    addresses = sum(n * (1 - (1 - 1 / n) ** _WARP) for n in lookups if n > 1)
    constant = 8 * addresses * (loop.count(_LDC) >= evaluations)
    branches = loop.count(_BRA) - 2 * calls >= evaluations
    cycles = max(Load(*(max(x, 0) for x in load)).cycles, constant)
    float_tests = sum(map(loop.count, _FLOAT_TESTS)) / evaluations
    return Estimate(cycles, branches, float_tests, loop.count(_BRA) / evaluations)


def guarded_cycles(task: Task, body: Body, whole: Body, arch: int) -> float:
    """For inputs in range, where `whole` is the body with its guard and the original behind it."""
    found = estimate(whole, arch)
    if found.jumps < 1:  # ptxas has predicated a short original, so all of it is always issued.
        return found.cycles
    # A trap takes one branch as the original does, but no BSSY and BSYNC to reconverge.
    return estimate(branching(task, body, "trap;"), arch, controls=2).cycles
