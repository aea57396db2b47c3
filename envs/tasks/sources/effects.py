"""Which bytes a function reads and writes, from its PTX and for all inputs."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ....grammar.ptx import syntax
from ...symbolic.execution import Execution
from ...symbolic.memory import Byte, Region, written
from ...symbolic.values import Unsupported, Value, unknown, walk
from ..signatures import Slot
from ..types import BF16, F16, U32, BF16x2, F16x2, FloatType
from .describing import Leaf, integer

_PAIRS = {F16: F16x2, BF16: BF16x2}


class Effect(NamedTuple):
    """On the memory behind one parameter."""

    read: set[int]  # bytes whose old value may matter
    written: dict[int, bool]  # and whether each always is
    alignment: int  # that its accesses need

    @property
    def end(self) -> int:
        return 1 + max((*self.read, *self.written), default=-1)


class Effects(NamedTuple):
    of_parameters: list[Effect]
    as_numbers: list[Region]  # those whose address a result depends on
    notes: list[str]
    unbounded: bool


def pointed_to(name: str, size: int = 0) -> Region:
    """It reaches as far as the function does, and `size` is that of its declared object."""
    return Region(name, "global", size, 16, lambda _: unknown(8), grows=True)


def effects_of(
    module: syntax.Module, function: syntax.Function, arguments: Sequence[Region | Value]
) -> Effects:
    """Raises `Unsupported` if it does anything but read and write its arguments and constants."""
    execution, regions = Execution(module), [x for x in arguments if isinstance(x, Region)]
    values = [x.pointer() if isinstance(x, Region) else x for x in arguments]
    state, results = execution.run(function, values)
    effects = []
    for region in regions:
        bytes_ = dict(written(state, region))
        results += [state.values[Byte(region, at)] for at in bytes_]
        read = region.read | {at for at, always in bytes_.items() if not always}
        alignment = max((size for at, size in region.accesses if at % size == 0), default=1)
        effects.append(Effect(read, bytes_, alignment))
    used = {x.detail.region for x in walk(results) if x.op == "address"}
    if not used <= set(regions):
        raise Unsupported("its result depends on an address")
    notes = [
        f"the initial values of {table.name} are used; if your program changes it, keep your own"
        for table in execution.memory.lookups
        if not table.name.startswith("__cudart")  # those of CUDA's own maths
    ]
    return Effects(effects, [x for x in regions if x in used], notes, execution.unbounded)


def tiled(leaves: Sequence[Leaf], size: int, end: int) -> list[Leaf]:
    """The leaves of an array of objects that covers `end` bytes."""
    return [
        x._replace(offset=x.offset + at)
        for at in range(0, max(end, 1), max(size, 1))
        for x in leaves
    ]


def slots_for(leaves: Sequence[Leaf], used: Iterable[int], inputs: bool) -> list[Slot]:
    """The words that carry these bytes. Padding has none, and small numbers share one."""
    used, parts = set(used), list[Slot]()
    for offset, size, type_ in leaves:
        touched = [at for at in range(offset, offset + size) if at in used]
        if len(touched) == size or touched and inputs:
            low = [Slot(offset, 4, U32())] * (size == 8)
            parts += [*low, Slot(offset + 4 * len(low), min(size, 4), type_, is_high=bool(low))]
        else:  # Only a part of the number is written.
            parts += [Slot(at, 1, integer(1, False)) for at in touched]
    words = itertools.groupby(sorted(parts, key=lambda x: x.offset), lambda x: x.offset // 4)
    return [slot for _, group in words for slot in _packed(list(group), inputs)]


def _packed(parts: list[Slot], inputs: bool) -> list[Slot]:
    first = parts[0].type
    if len(parts) == 1 or sum(x.size for x in parts) < 4 or any(x.type != first for x in parts):
        return parts
    if isinstance(first, FloatType):
        return [Slot(parts[0].offset, 4, _PAIRS[type(first)](finite=False))]
    return parts if inputs and first == U32(0, 1) else [Slot(parts[0].offset, 4, U32())]


def output_slots(leaves: Sequence[Leaf], effect: Effect) -> list[Slot]:
    """Bytes share a word only if all of them are always written."""
    slots = slots_for(leaves, (at for at, always in effect.written.items() if always), inputs=False)
    for leaf in leaves:
        own = range(leaf.offset, leaf.offset + leaf.size)
        sometimes = [at for at in own if effect.written.get(at) is False]
        slots += [x._replace(always=False) for x in slots_for([leaf], sometimes, inputs=False)]
    return sorted(slots, key=lambda slot: slot.offset)
