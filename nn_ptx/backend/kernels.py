"""A plan's launches as PTX, and loaded on their devices."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from ...compiler import Target
from ...compiler.codegen.kernels import Launch
from ...compiler.graph.nodes import INPUT, Node
from ...grammar.kernels.entries import ENTRY, FAILED_ASSERTION, Entry, Lowered, side_by_side
from ...grammar.kernels.lowering import entry_of
from ...ptx_kernels import loops
from ...ptx_kernels.launching import shared_device
from ...runtime import LaunchError, prepared
from ...runtime.device import usable_cores
from ...runtime.tensor_maps import TensorMap

_MOST_FETCHED = 12 << 20  # for one launch: a quarter of an H100's L2 cache


class IndexOutOfRangeError(IndexError, RuntimeError):
    """A kernel on the CPU device met an index out of range. PyTorch raises either kind."""


@dataclasses.dataclass
class CompiledKernel:
    operations: list[str]
    schedule: str
    sass: str
    ptx: str
    grid: int
    block: int
    device: str
    sizes: list[int]  # of its arrays, in bytes
    bytes_moved: int
    shared: int = 0  # bytes of dynamic shared memory
    maps: Sequence[tuple[int, TensorMap]] = ()  # each with its array's position
    multiplications: int = 0  # of a matmul
    precision: str = ""
    seconds: float | None = None
    floor_seconds: float | None = None
    overlaps: bool = False  # the end of the launch before it

    def load(self) -> prepared.Launch:
        maps = [(array, TensorMap(*fields)) for array, fields in self.maps]
        shape = prepared.Shape(self.grid, self.block, self.shared, maps, self.overlaps)
        if self.device != "cpu":
            card = prepared.card(torch.device(self.device).index)
            return card.prepare(self.ptx, ENTRY, shape, len(self.sizes))
        launch = prepared.on_cpu(shared_device("cpu"), self.ptx, shape, self.sizes)

        def checked(*arguments: int) -> None:
            try:
                launch(*arguments)
            except LaunchError as error:
                if "assertion" not in str(error):
                    raise
                cause = f"{FAILED_ASSERTION} in the kernel of {', '.join(self.operations)}"
                raise IndexOutOfRangeError(cause) from None

        return checked


def loaded(kernels: Sequence[CompiledKernel]) -> list[prepared.Launch]:
    on_gpu = any(x.device != "cpu" for x in kernels)
    distinct = {(x.ptx, x.device): x for x in kernels}.values()
    with ThreadPoolExecutor(usable_cores() if on_gpu else 1) as pool:
        first = dict(zip(map(id, distinct), pool.map(CompiledKernel.load, distinct), strict=True))
    # The others come afterwards, and so find their machine code ready.
    return [first.get(id(x)) or x.load() for x in kernels]


def _ready_bytes(parts: Sequence[Launch]) -> tuple[int, ...]:
    """For each array. Those that count are the graph's inputs that a kernel reads whole."""
    found, left = [], _MOST_FETCHED
    for part in parts:
        for array in part.arrays:
            size = array.storage_size * array.type.size
            counts = array.kind == INPUT and array.aligned and size <= part.bytes_moved
            found.append(min(size, left) * counts)
            left -= found[-1]
    return tuple(found)


class Lowering:
    """Equal kernels are lowered once, since a model's layers repeat theirs."""

    def __init__(self, targets: dict[str, Target], for_graphs: bool) -> None:
        self._targets, self._for_graphs = targets, for_graphs
        self._texts, self._entries = dict[int, str](), dict[tuple[str, str], Entry]()
        self._whole: dict[tuple[str, str, bool, bool, tuple[int, ...]], Lowered] = {}

    def entry(self, launch: Launch) -> Entry:
        if id(launch) not in self._texts:
            self._texts[id(launch)] = str(launch.kernel)
        if (key := (self._texts[id(launch)], launch.device)) not in self._entries:
            arch = self._targets[launch.device].arch
            self._entries[key] = entry_of(launch.kernel, arch=arch, routines=loops.ROUTINES)
        return self._entries[key]

    def kernel(self, parts: list[Launch], aliases: Mapping[Node, Node]) -> CompiledKernel:
        """`aliases` are the arrays in whose memory some others lie."""
        device, entries = parts[0].device, [*map(self.entry, parts)]
        text, target = "\n".join(self._texts[id(x)] for x in parts), self._targets[device]
        overlaps = self._for_graphs and target.is_gpu and target.arch >= 90
        overlaps = overlaps and all(x.is_short for x in parts)
        ready = _ready_bytes(parts) if overlaps else ()
        overwrites = aliases.get(parts[0].arrays[-1]) in parts[0].arrays
        if (key := (text, device, overlaps, overwrites, ready)) not in self._whole:
            whole = side_by_side(entries).coherent() if overwrites else side_by_side(entries)
            self._whole[key] = (whole.overlapping(ready) if overlaps else whole).lowered()
        arrays, maps = list[Node](), []
        for part in parts:
            maps += [(len(arrays) + part.arrays.index(array), x) for array, x in part.maps]
            arrays += part.arrays
        return CompiledKernel(
            list(dict.fromkeys(x for part in parts for x in part.operations)),
            "; beside ".join(x.schedule for x in parts),
            text,
            *self._whole[key],
            device,
            [x.storage_size * x.type.size for x in arrays],
            sum(x.bytes_moved for x in parts),
            max(x.shared for x in entries),
            maps,
            sum(x.multiplications for x in parts),
            max(x.precision for x in parts),
            overlaps=overlaps,
        )
