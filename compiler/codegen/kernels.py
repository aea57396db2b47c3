"""Writes each scheduled region's program in the kernel language."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from ...grammar.kernels import Kernel
from ...grammar.kernels.numbers import Resizing
from ...grammar.kernels.program import Body
from ...runtime.tensor_maps import TensorMap
from ..fusion.regions import LoopRegion
from ..graph.buffers import Buffer
from ..graph.graph import Stage, require
from ..graph.nodes import Call, Node
from ..graph.padding import Extents
from ..scheduling.attention import StagedAttention
from ..scheduling.loops import Schedule
from ..scheduling.matmuls.regions import StagedMatmul, TmaMatmul
from ..scheduling.schedules import ScheduledRegion, Schedules
from ..scheduling.tma_attention import TmaAttention
from ..target import Target, Targets
from .attention.staged import StagedAttentionWriter
from .attention.tma import tma_attention_kernel
from .frames import Frame
from .loops import loop_kernel
from .signatures import Signature
from .staged_matmul import staged_kernel
from .tma_matmul.kernel import TmaMatmulWriter


@dataclass(frozen=True, eq=False)
class GeneratedKernel:
    scheduled: ScheduledRegion
    program: Kernel
    text: str  # of the program
    arrays: tuple[Buffer, ...]  # its arguments: those that it reads, and then those that it writes
    maps: tuple[tuple[Buffer, TensorMap], ...]  # come before them
    resizing: Resizing | None  # if it is padded to a bucket

    @property
    def device(self) -> str:
        return self.scheduled.device

    @property
    def written(self) -> set[Buffer]:
        return {buffer.memory for buffer in self.scheduled.outputs}

    def __str__(self) -> str:
        return f"kernel({', '.join(map(str, self.arrays))})\n{self.text}"


class Kernels(Stage[GeneratedKernel | Call]):
    @property
    def kernels(self) -> list[GeneratedKernel]:
        return [step for step in self.steps if isinstance(step, GeneratedKernel)]


def _body(frame: Frame, step: ScheduledRegion, target: Target) -> Body:
    region = step.region
    if isinstance(region, StagedAttention):
        return StagedAttentionWriter(frame, region, target).body()
    if isinstance(region, TmaAttention):
        return tma_attention_kernel(frame, region, target)
    if isinstance(region, TmaMatmul):
        return TmaMatmulWriter(frame, region, target).body()
    if isinstance(region, StagedMatmul):
        return staged_kernel(frame, region, target)
    assert isinstance(region, LoopRegion) and isinstance(step.schedule, Schedule)
    return loop_kernel(frame, region.work, step.schedule)


def _generated(step: ScheduledRegion, targets: Targets, extents: Extents) -> GeneratedKernel:
    has_padding = any(x.memory.layout or x in extents for x in (*step.inputs, *step.outputs))
    frame = Frame(extents, has_padding or step.is_padded)
    program, arrays = frame.kernel(_body(frame, step, targets[step.device]))
    fits = program.shared_bytes <= step.footprint.shared_bytes
    require(fits, repr(step), "takes more shared memory than its schedule said")
    return GeneratedKernel(step, program, str(program), arrays, tuple(frame.maps), frame.resizing)


def generated(schedules: Schedules, targets: Targets, extents: Extents) -> Kernels:
    """The language checks each program when it is lowered to PTX."""
    known: dict[Hashable, tuple[GeneratedKernel, Signature]] = {}

    def kernel_of(step: Node) -> GeneratedKernel:
        assert isinstance(step, ScheduledRegion)
        signature = Signature(step, extents)
        if not (found := known.get(signature.key)):
            found = known[signature.key] = _generated(step, targets, extents), signature
        kernel, first = found
        own = dict(zip(first.buffers, signature.buffers, strict=True))
        arrays = tuple(own[array] for array in kernel.arrays)
        maps = tuple((own[array], described) for array, described in kernel.maps)
        return replace(kernel, scheduled=step, arrays=arrays, maps=maps)

    steps = (step if isinstance(step, Call) else kernel_of(step) for step in schedules.steps)
    return Kernels(tuple(steps), schedules.outputs, schedules.num_inputs)
