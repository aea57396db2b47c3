"""The PTX around lowered kernels. Several that do not depend on each other can share one entry."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..lowering import header
from ..program import SassError
from .writer import ONCHIP_START

ENTRY, FAILED_ASSERTION = "kernel", "index out of range"
MAX_STATIC_BYTES, _ONCHIP_ALIGNMENT = 48 << 10, 1024
_MAX_PARAMETER_BYTES = 4096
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
    directives: list[str]
    arch: int
    is_for_hopper: bool  # and for no later card
    about: str = ""

    def _number(self, directive: str) -> int:
        found = re.search(rf"\.{directive} (\d+)", "\n".join(self.directives))
        return int(found[1]) if found else 0

    @property
    def cluster(self) -> int:
        return self._number("reqnctapercluster") or 1

    @property
    def resident(self) -> int:
        """The blocks that must fit on a multiprocessor, or 0."""
        return self._number("minnctapersm")

    @property
    def _static_sizes(self) -> dict[str, int]:
        """The driver's linker puts dynamic memory after them, whatever alignment that asks for."""
        step = _ONCHIP_ALIGNMENT if self.shared else 1
        return {name: -(-size // step) * step for name, size in self.static.items()}

    def lowered(self) -> Lowered:
        if (size := 128 * len(self.maps) + 8 * len(self.pointers)) > _MAX_PARAMETER_BYTES:
            raise SassError(
                f"its arrays need {size:,} bytes of parameters, of {_MAX_PARAMETER_BYTES:,}"
            )
        kind = f".shared .align {_ONCHIP_ALIGNMENT if self.shared else 16} .b8"
        static = (f"{kind} {name}[{size}];" for name, size in self._static_sizes.items())
        text = "".join(f"    {line}\n" for line in (*static, *self.lines))
        maps = (f".param .align 64 .b8 {name}[128]" for name in self.maps)
        parameters = ", ".join([*maps, *(f".param .u64 {name}" for name in self.pointers)])
        limits = "\n".join([f".maxntid {self.block}", *self.directives])
        is_recent = self.cluster > 1 or self.is_for_hopper or "cp.async.bulk" in text
        start = header(self.arch, "8.0" * is_recent)
        start = start.replace("sm_90", "sm_90a") if self.is_for_hopper else start
        start += f".extern {kind} {ONCHIP_START}[];\n" * bool(self.shared)
        return Lowered(
            f"// grid: {self.grid}, block: {self.block}\n// {self.about}\n{start}\n"
            f"{_ASSERTING * ('__assertfail' in text)}"
            f".visible .entry {ENTRY}({parameters})\n{limits}\n{{\n{text}}}\n",
            self.grid,
            self.block,
        )

    def coherent(self) -> "Entry":
        """For inputs that change while it runs, which it may not load as read-only."""
        return self._replace(lines=[x.replace("ld.global.nc", "ld.global") for x in self.lines])

    def overlapping(self, ready: Sequence[int] = ()) -> "Entry":
        """For a launch that may start before those ahead of it end, from sm_90 on.

        It waits before its first access, and only then lets the next launch start. `ready` says
        for each array how many of its first bytes the cache is to fetch meanwhile.
        """
        arrays = {name: size // 16 * 16 for name, size in zip(self.pointers, ready, strict=False)}
        fetching = _fetching({x: y for x, y in arrays.items() if y}, self.grid, self.block)
        start = [*fetching, "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"]
        return self._replace(lines=start + self.coherent().lines, arch=max(self.arch, 90))


def _fetching(sizes: dict[str, int], grid: int, block: int) -> list[str]:
    """The first warp of each of the first blocks asks for pieces of the arrays."""
    blocks, threads = min(grid, _FETCHING_BLOCKS), min(block, 32)
    lines = [
        "{ .reg .b32 %block, %piece, %left; .reg .b64 %from; .reg .pred %asks;",
        "mov.u32 %block, %ctaid.x; mov.u32 %piece, %tid.x;",
        f"setp.lt.u32 %asks, %block, {blocks}; setp.lt.and.u32 %asks, %piece, {threads}, %asks;",
        f"@!%asks bra fetched; mad.lo.u32 %piece, %piece, {blocks}, %block;",
    ]
    for name, size in sizes.items():
        piece = (size // (blocks * threads * _PIECE_BYTES) + 1) * _PIECE_BYTES
        lines += [
            f"ld.param.u64 %from, [{name}]; mad.wide.u32 %from, %piece, {piece}, %from;",
            f"mad.lo.s32 %left, %piece, -{piece}, {size}; min.s32 %left, %left, {piece};",
            "setp.gt.s32 %asks, %left, 0;",
            "@%asks cp.async.bulk.prefetch.L2.global [%from], %left;",
        ]
    return [*lines, "fetched: }"] if sizes else []


def _as_part(entry: Entry, number: int, first: int, block: int) -> list[str]:
    """Within it, blocks count from 0 again. Threads that it has no use for end at once."""
    names = {x: f"{x}_{number}" for x in (*entry.maps, *entry.pointers)}
    names |= {"%ctaid.x": "%own_block", "%nctaid.x": str(entry.grid)}
    names |= {"%clusterid.x": "%own_team", "%nclusterid.x": str(entry.grid // entry.cluster)}
    names |= {"bar.sync 0": f"bar.sync 0, {entry.block}"} if entry.block < block else {}
    named = re.compile(rf"(?<![%\w])({'|'.join(map(re.escape, names))})\b")
    return [
        f"setp.ge.u32 %is_other, %any_block, {first + entry.grid};",
        f"@%is_other bra.uni after{number};",
        f"sub.u32 %own_block, %any_block, {first};",
        f"div.u32 %own_team, %own_block, {entry.cluster};",
        *[f"setp.ge.u32 %is_other, %any_thread, {entry.block}; @%is_other ret;"]
        * (entry.block < block),
        "{",
        *(named.sub(lambda x: names[x[0]], line) for line in entry.lines),
        "}",
        f"after{number}:",
    ]


def side_by_side(entries: Sequence[Entry]) -> Entry:
    """Each gets its own stretch of the grid. All the maps come first, and then all the pointers."""
    if len(entries) == 1:
        return entries[0]
    if len({x.cluster for x in entries}) > 1:
        raise ValueError("kernels that share a launch need clusters of one size")
    block, grid, cluster = max(x.block for x in entries), 0, entries[0].cluster
    lines = [".reg .b32 %any_block, %any_thread, %own_block, %own_team; .reg .pred %is_other;"]
    lines += ["mov.u32 %any_block, %ctaid.x; mov.u32 %any_thread, %tid.x;"]
    for number, entry in enumerate(entries):
        lines, grid = lines + _as_part(entry, number, grid, block), grid + entry.grid
    # No part may get fewer registers than it has alone.
    resident = min(x.resident * x.block // block for x in entries)
    resident = max(resident, int(any(x.resident for x in entries)))
    return Entry(
        [*lines, "ret;"],
        [f"{name}_{n}" for n, x in enumerate(entries) for name in x.maps],
        [f"{name}_{n}" for n, x in enumerate(entries) for name in x.pointers],
        {name: max(y.static.get(name, 0) for y in entries) for x in entries for name in x.static},
        max(x.shared for x in entries),
        grid,
        block,
        [f".minnctapersm {resident}"] * bool(resident)
        + [f".reqnctapercluster {cluster}"] * (cluster > 1),
        max(x.arch for x in entries),
        any(x.is_for_hopper for x in entries),
    )
