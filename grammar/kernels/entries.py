"""The PTX around lowered kernels. Several that do not depend on each other can share one entry."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..lowering import header
from ..program import SassError
from .numbers import PARAMETER, Numbers, loading
from .routines import Placement
from .writer import ONCHIP_START

ENTRY, FAILED_ASSERTION = "kernel", "index out of range"
MAX_STATIC_BYTES, _ONCHIP_ALIGNMENT = 48 << 10, 1024
_MAX_PARAMETER_BYTES = 4096
VECTOR_ATOMIC = "red.global.add.v"  # and its width
_FETCHING_BLOCKS, _PIECE_BYTES = 128, 4096
_ASSERTING = (
    ".extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line, "
    ".param .b64 function, .param .b64 size);\n"
    f".global .b8 failure[] = {{{', '.join(map(str, FAILED_ASSERTION.encode()))}, 0}};\n"
    f".global .b8 source[] = {{{', '.join(map(str, b'ptxgym'))}, 0}};\n"
)
FAILURE = [
    "failed: { .param .b64 message, file, function, size; .param .b32 line;",
    "cvta.global.u64 %w, failure; st.param.b64 [message], %w; cvta.global.u64 %w, source;",
    "st.param.b64 [file], %w; st.param.b64 [function], %w; st.param.b32 [line], 0;",
    "st.param.b64 [size], 1; call __assertfail, (message, file, line, function, size); }",
    "trap;",
]


class Lowered(NamedTuple):
    """PTX whose entry `kernel` takes 16-byte aligned pointers to the inputs, then the outputs."""

    ptx: str
    grid: int
    block: int


class Entry(NamedTuple):
    lines: list[str]
    maps: list[str]  # its first parameters
    pointers: list[str]
    static: dict[str, int]  # shared arrays, and their bytes
    shared: int  # bytes of dynamic shared memory
    grid: int
    block: int
    cluster: int
    resident: int  # the blocks that must fit on a multiprocessor, or 0
    directives: list[str]
    arch: int
    is_for_hopper: bool  # and for no later card
    asserts: bool
    about: str = ""
    prefetches: bool = False
    is_resizable: bool = False  # Then its text has no size, not even the grid's.
    numbers: tuple[int, ...] = ()  # the words of its last parameter, if it has any
    placed: Callable[[Placement], "Entry"] | None = None  # lowers the same kernel for another place

    @property
    def _static_sizes(self) -> dict[str, int]:
        """The driver's linker puts dynamic memory after them, whatever alignment that asks for."""
        step = _ONCHIP_ALIGNMENT if self.shared else 1
        return {name: -(-size // step) * step for name, size in self.static.items()}

    def lowered(self, name: str = ENTRY) -> Lowered:
        size = 128 * len(self.maps) + 8 * len(self.pointers) + 4 * len(self.numbers)
        if size > _MAX_PARAMETER_BYTES:
            raise SassError(
                f"its arrays need {size:,} bytes of parameters, of {_MAX_PARAMETER_BYTES:,}"
            )
        kind = f".shared .align {_ONCHIP_ALIGNMENT if self.shared else 16} .b8"
        static = (f"{kind} {array}[{size}];" for array, size in self._static_sizes.items())
        lines = *static, *loading(len(self.numbers)), *self.lines
        text = "".join(f"    {line}\n" for line in lines)
        maps = (f".param .align 64 .b8 {x}[128]" for x in self.maps)
        numbers = (
            [f".param .align 4 .b8 {PARAMETER}[{4 * len(self.numbers)}]"] if self.numbers else []
        )
        parameters = ", ".join([*maps, *(f".param .u64 {x}" for x in self.pointers), *numbers])
        grid = "any" if self.is_resizable else self.grid
        limits = "\n".join([f".maxntid {self.block}", *self.directives])
        is_recent = self.cluster > 1 or self.is_for_hopper or self.prefetches
        version = "8.1" if VECTOR_ATOMIC in text else "8.0" if is_recent else ""
        start = header(self.arch, version, self.is_for_hopper)
        start += f".extern {kind} {ONCHIP_START}[];\n" if self.shared else ""
        return Lowered(
            f"// grid: {grid}, block: {self.block}\n// {self.about}\n{start}\n"
            f"{_ASSERTING if self.asserts else ''}"
            f".visible .entry {name}({parameters})\n{limits}\n{{\n{text}}}\n",
            self.grid,
            self.block,
        )

    def overlapping(self, ready: Sequence[int] = ()) -> "Entry":
        """For a launch that may start before those ahead of it end, from sm_90 on.

        It must be coherent. It waits before its first access, and only then lets the next launch
        start. `ready` says for each array how many of its first bytes to prefetch meanwhile.
        """
        arrays = {name: size // 16 * 16 for name, size in zip(self.pointers, ready, strict=False)}
        numbers = Numbers(self.is_resizable, self.numbers)
        fetching = _fetching({x: y for x, y in arrays.items() if y}, self.grid, self.block, numbers)
        start = [*fetching, "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"]
        arch = max(self.arch, 90)
        changes = {"prefetches": bool(fetching), "numbers": tuple(numbers.values)}
        return self._replace(lines=start + self.lines, arch=arch, **changes)


def _fetching(sizes: dict[str, int], grid: int, block: int, numbers: Numbers) -> list[str]:
    """The first warp of each of the first blocks asks for pieces of the arrays."""
    if not sizes:
        return []
    count, threads = min(grid, _FETCHING_BLOCKS), min(block, 32)
    blocks = numbers.operand(count)
    lines = [
        "{ .reg .b32 %block, %piece, %left; .reg .b64 %from; .reg .pred %asks;",
        "mov.u32 %block, %ctaid.x; mov.u32 %piece, %tid.x;",
        f"setp.lt.u32 %asks, %block, {blocks}; setp.lt.and.u32 %asks, %piece, {threads}, %asks;",
        f"@!%asks bra fetched; mad.lo.u32 %piece, %piece, {blocks}, %block;",
    ]
    for name, size in sizes.items():
        each = (size // (count * threads * _PIECE_BYTES) + 1) * _PIECE_BYTES
        piece, back, size = map(numbers.operand, (each, -each, size))
        lines += [
            f"ld.param.u64 %from, [{name}]; mad.wide.u32 %from, %piece, {piece}, %from;",
            f"mad.lo.s32 %left, %piece, {back}, {size}; min.s32 %left, %left, {piece};",
            "setp.gt.s32 %asks, %left, 0;",
            "@%asks cp.async.bulk.prefetch.L2.global [%from], %left;",
        ]
    return [*lines, "fetched: }"]


def _as_part(entry: Entry, number: int, first: str, end: str, block: int) -> list[str]:
    """Within it, blocks count from 0 again. Threads that it has no use for end at once."""
    lines = [
        f"setp.ge.u32 %is_other, %any_block, {end};",
        f"@%is_other bra.uni after{number};",
        f"sub.u32 %own_block, %any_block, {first};",
        f"div.u32 %own_team, %own_block, {entry.cluster};",
    ]
    if entry.block < block:
        lines.append(f"setp.ge.u32 %is_other, %any_thread, {entry.block}; @%is_other ret;")
    return [*lines, "{", *entry.lines, "}", f"after{number}:"]


def _lowered_as_part(entry: Entry, number: int, block: int, at: Placement) -> Entry:
    assert entry.placed
    at = at._replace(suffix=f"_{number}", block="%own_block")
    at = at._replace(barrier=f"bar.sync 0, {entry.block};") if entry.block < block else at
    return entry.placed(at)


def side_by_side(entries: Sequence[Entry], is_coherent: bool = False) -> Entry:
    """Each gets its own stretch of the grid. All the maps come first, and then all the pointers."""
    at = Placement(is_coherent)
    if len(entries) == 1:
        assert entries[0].placed
        return entries[0].placed(at)
    cluster, *others = {entry.cluster for entry in entries}
    if others:
        raise ValueError("kernels that share a launch need clusters of one size")
    block = max(entry.block for entry in entries)
    numbers = Numbers(any(entry.is_resizable for entry in entries))
    ends = ["0", *map(numbers.operand, itertools.accumulate(entry.grid for entry in entries))]
    at = at._replace(numbers=tuple(numbers.values))
    parts = []
    for number, entry in enumerate(entries):
        parts.append(_lowered_as_part(entry, number, block, at))
        at = at._replace(numbers=parts[-1].numbers)
    lines = [".reg .b32 %any_block, %any_thread, %own_block, %own_team; .reg .pred %is_other;"]
    lines += ["mov.u32 %any_block, %ctaid.x; mov.u32 %any_thread, %tid.x;"]
    static = Counter[str]()
    for number, part in enumerate(parts):
        lines += _as_part(part, number, ends[number], ends[number + 1], block)
        static |= Counter(part.static)
    # No part may get fewer registers than it has alone.
    resident = min(part.resident * part.block // block for part in parts)
    resident = max(resident, int(any(part.resident for part in parts)))
    directives = [f".minnctapersm {resident}"] if resident else []
    directives += [f".reqnctapercluster {cluster}"] if cluster > 1 else []
    return Entry(
        lines=[*lines, "ret;"],
        maps=[name for part in parts for name in part.maps],
        pointers=[name for part in parts for name in part.pointers],
        static=static,
        shared=max(part.shared for part in parts),
        grid=sum(part.grid for part in parts),
        block=block,
        cluster=cluster,
        resident=resident,
        directives=directives,
        arch=max(part.arch for part in parts),
        is_for_hopper=any(part.is_for_hopper for part in parts),
        asserts=any(part.asserts for part in parts),
        is_resizable=numbers.resizing,
        numbers=at.numbers,
    )
