"""Lowers kernels to PTX, gives them their launches and their memory, and records all that."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...grammar.kernels.entries import Entry, Lowered, side_by_side
from ...grammar.kernels.lowering import entry_of
from ...grammar.kernels.routines import Placement
from ...ptx_kernels.loops import ROUTINES
from ..codegen.kernels import GeneratedKernel, Kernels
from ..graph.buffers import Buffer, Slice, View
from ..graph.indices import Size
from ..graph.nodes import Call, views_in, with_views
from ..target import Targets
from .calls import with_calls_gathered
from .executable import Array, ArrayView, CallResult, CompiledKernel, Executable, HostCall, Launch
from .formulas import Formula
from .horizontal import fused_horizontally
from .memory import Arena, Step, aliases_for, arena_for, arrays_of

_LONGEST_NAME, _COPIES = 80, ("_to_copy", "clone", "copy", "copy_")
_MOST_PREFETCHED = 12 << 20  # for one launch: a quarter of an H100's L2 cache


class Usage(NamedTuple):
    """How an executable will be run."""

    in_cuda_graph: bool = False
    donated: Collection[int] = ()  # the inputs that nobody needs afterwards
    is_timed: bool = False  # Then each kernel has a launch of its own, and can be repeated.


def _prefetched_bytes(parts: Sequence[GeneratedKernel]) -> Iterator[int]:
    """For each array. Those that count are the graph's inputs that a kernel reads whole."""
    left = _MOST_PREFETCHED
    for part in parts:
        for array in part.arrays:
            is_whole = array.nbytes <= part.scheduled.bytes_moved
            counts = array.position is not None and array.aligned and is_whole and not array.layout
            size = min(array.nbytes, left) if counts else 0
            left -= size
            yield size


def _entry_name(operations: Sequence[str]) -> str:
    """As profilers show it. The operations that only copy come last, and may not fit."""
    ordered = sorted(operations, key=lambda name: name in _COPIES)
    words = re.findall("[A-Za-z0-9]+", " ".join(ordered).replace("native", ""))
    return "_".join(["ptxgym", *words])[:_LONGEST_NAME].rstrip("_")


def _lengths(arrays: Sequence[Buffer], first: int) -> Iterator[tuple[int, int, int]]:
    """Each array of run-time size, the argument that counts its parts, and the bytes of a part."""
    for number, array in enumerate(arrays, first):
        for size, factor in array.layout.length.terms if array.layout else ():
            assert isinstance(size, Size)
            yield number, first + arrays.index(size.buffer), factor * array.type.size


class Assembler:
    """It lowers equal kernels once, since a model's layers repeat theirs, and so do its plans."""

    def __init__(self, targets: Targets, usage: Usage) -> None:
        self._targets, self._usage = targets, usage
        self._entries: dict[Any, Entry] = {}
        self._lowered: dict[Any, tuple[Lowered, tuple[int, ...]]] = {}

    def _may_start_early(self, kernel: GeneratedKernel) -> bool:
        target = self._targets[kernel.device]
        is_possible = self._usage.in_cuda_graph and target.is_gpu and target.arch >= 90
        return is_possible and kernel.scheduled.is_short

    def _entry(self, kernel: GeneratedKernel) -> Entry:
        if (key := (kernel.text, kernel.resizing, kernel.device)) not in self._entries:
            arch = self._targets[kernel.device].arch
            likely = Placement(is_coherent=self._may_start_early(kernel))
            self._entries[key] = entry_of(
                kernel.program, arch=arch, routines=ROUTINES, at=likely, resizing=kernel.resizing
            )
        return self._entries[key]

    def _compiled(self, parts: list[GeneratedKernel], overwrites: bool) -> CompiledKernel:
        device = parts[0].device
        entries = list(map(self._entry, parts))
        text = "\n".join(part.text for part in parts)
        overlaps = all(map(self._may_start_early, parts))
        prefetched = tuple(_prefetched_bytes(parts)) if overlaps else ()
        origins = dict.fromkeys(x for part in parts for x in part.scheduled.origins)
        anchors = [x for part in parts for x in part.scheduled.region.anchor.origins[-1:]]
        operations = tuple(dict.fromkeys(origin.name for origin in origins))
        name = _entry_name(operations)
        resizings = tuple(part.resizing for part in parts)
        key = name, text, *resizings, device, overlaps, overwrites, prefetched
        if key not in self._lowered:
            whole = side_by_side(entries, is_coherent=overlaps or overwrites)
            whole = whole.overlapping(prefetched) if overlaps else whole
            self._lowered[key] = whole.lowered(name), whole.numbers
        lowered, numbers = self._lowered[key]
        sizes, maps, lengths = [], [], []
        for part in parts:
            maps += [(len(sizes) + part.arrays.index(array), map) for array, map in part.maps]
            lengths += _lengths(part.arrays, len(sizes))
            sizes += [None if x.is_by_value else x.most_elements * x.type.size for x in part.arrays]
        steps = [part.scheduled for part in parts]
        return CompiledKernel(
            name=name,
            operations=operations,
            steps=tuple(dict.fromkeys(origin.step for origin in (*anchors, *origins))),
            schedule="; beside ".join(step.description for step in steps),
            sass=text,
            **lowered._asdict(),
            device=device,
            sizes=tuple(sizes),
            bytes_moved=sum(step.bytes_moved for step in steps),
            shared=max(entry.shared for entry in entries),
            maps=tuple(maps),
            multiplications=sum(step.multiplications for step in steps),
            precision=max(step.precision for step in steps),
            overlaps=overlaps,
            lengths=tuple(lengths),
            numbers=numbers,
        )

    def _steps(self, kernels: Kernels) -> list[Step]:
        if self._usage.is_timed:
            return [step if isinstance(step, Call) else [step] for step in kernels.steps]
        kernels = kernels.with_steps(with_calls_gathered(kernels.steps))
        return fused_horizontally(kernels, self._entry, self._targets, self._usage.in_cuda_graph)

    def _may_overwrite(self, buffer: Buffer) -> bool:
        if buffer.position is None:
            return self._usage.in_cuda_graph  # Nothing is freed within a CUDA graph.
        is_donated = buffer.position in self._usage.donated and not isinstance(buffer, Slice)
        return is_donated and not self._usage.is_timed

    def assembled(self, kernels: Kernels, formulas: tuple[Formula, ...] = ()) -> Executable:
        steps = self._steps(kernels)
        results = {buffer.memory for buffer in kernels.results}
        donated = set(filter(self._may_overwrite, (x for step in steps for x in arrays_of(step))))
        aliases = aliases_for(steps, donated, results)
        has_arena = self._usage.in_cuda_graph and len({x.device for x in kernels.kernels}) == 1
        arena = arena_for(steps, results, aliases, donated) if has_arena else Arena()
        table = _ArrayTable(kernels, steps, aliases, arena)
        records = []
        for step in steps:
            if isinstance(step, Call):
                records.append(table.call(step))
            else:
                kernel = self._compiled(step, overwrites=not step[0].written.isdisjoint(aliases))
                written = (x for part in step for x in part.arrays if x in part.written)
                arguments = tuple(map(table.number, arrays_of(step)))
                records.append(Launch(kernel, arguments, tuple(map(table.number, written))))
        outputs = table.with_array_views(kernels.outputs)
        return Executable(
            tuple(table.arrays), kernels.num_inputs, arena.size, tuple(records), outputs, formulas
        )


class _ArrayTable:
    """Numbers the buffers, as the steps come to need them."""

    def __init__(
        self, kernels: Kernels, steps: list[Step], aliases: Mapping[Buffer, Buffer], arena: Arena
    ) -> None:
        self.arrays: list[Array | None] = [None] * kernels.num_inputs
        self._numbers: dict[Buffer, int] = {}
        self._aliases, self._arena = aliases, arena
        calls = [step for step in steps if isinstance(step, Call)]
        self._from_calls = {buffer for call in calls for buffer in call.outputs}
        returned = list(views_in(kernels.outputs))
        self._returned_whole = {
            view.buffer.memory: view for view in returned[::-1] if view.is_whole and not view.source
        }
        handed = [*returned, *(view for call in calls for view in call.views)]
        self._indexed = {view.buffer for view in handed if not view.is_its_buffer}
        self._indexed.update(array for kernel in kernels.kernels for array in kernel.arrays)

    def _array(self, buffer: Buffer) -> Array:
        is_given = buffer.position is not None or buffer in self._from_calls
        # One that is returned whole is made in the shape in which it is returned.
        view: View = buffer.view if is_given else self._returned_whole.get(buffer, buffer.view)
        form = repr(buffer), buffer.type.name, view.shape, view.strides, buffer.device
        if isinstance(buffer, Slice):
            offset, host = buffer.start * buffer.type.size, self.number(buffer.whole)
            return Array(*form, is_given=True, offset=offset, host=host)
        alias = self._numbers[self._aliases[buffer]] if buffer in self._aliases else None
        source = buffer.layout.source if buffer.layout else None
        host = self._arena.hosts[buffer].position if buffer in self._arena.hosts else None
        return Array(*form, is_given, self._arena.offsets.get(buffer), alias, source, host)

    def number(self, buffer: Buffer) -> int:
        if buffer not in self._numbers:
            number = None if isinstance(buffer, Slice) else buffer.position
            if number is None:
                number = len(self.arrays)
                self.arrays.append(None)
            self.arrays[number] = self._array(buffer)
            self._numbers[buffer] = number
        return self._numbers[buffer]

    def with_array_views(self, value: Any) -> Any:
        def array_view(view: View) -> ArrayView:
            layout = view.shape, view.strides, view.offset, view.source
            return ArrayView(self.number(view.buffer.memory), *layout)

        return with_views(value, array_view)

    def call(self, call: Call) -> HostCall:
        arguments, keywords = self.with_array_views((call.arguments, call.keywords))
        results = tuple(
            buffer and type and CallResult(self.number(buffer), type, buffer in self._indexed)
            for buffer, type in zip(call.results, call.result_types, strict=True)
        )
        return HostCall(call.function, arguments, keywords, results)
