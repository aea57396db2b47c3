"""Writes a matmul's kernel in the staged loop: its loads, and its epilogue in shared memory."""

import math

from ...grammar.kernels import Statement
from ...grammar.kernels.program import BARRIER, GRID, ONCHIP, REGISTERS, THREAD, Body
from ...ptx_kernels.loops.layouts import accumulators
from ..graph.buffers import Buffer
from ..graph.indices import ZERO, Variable, delinearize, linearize, number_of
from ..scheduling.loops import in_one_block
from ..scheduling.matmuls.regions import StagedMatmul, on_chip_starts
from ..scheduling.tiling.operands import Operand
from ..scheduling.tiling.tilings import GROUP, Layout
from ..target import Target
from .frames import Frame, enclosed
from .loops import within_block
from .skipping import exit_if_idle
from .staging import cleared, filled, slot
from .statements import Statements

_BARRIER = (Statement(BARRIER),)


def _main_loop(frame: Frame, region: StagedMatmul, thread: Variable, target: Target) -> Body:
    layout, tiling = region.layout, region.layout.tiling
    stages = frame.declare("stages", layout.type, layout.stages_bytes // layout.type.size, ONCHIP)
    stage = layout.step.index % tiling.stages * layout.stage_bytes
    fetch = put = ()
    for operand, start in zip(region.operands, (stage, stage + layout.a_bytes), strict=True):
        assert isinstance(operand, Operand)
        fetching, putting = filled(frame, operand, stages, start, thread, target.arch >= 80)
        fetch += fetching
        put += putting
    across, down = delinearize(thread.index // GROUP, (tiling.across, tiling.down))
    run = ZERO if tiling.unit == "wgmma" else thread.index % GROUP // 32 * 2
    a = layout.a_offset(down * layout.row_blocks, run)
    b = across * (tiling.width // tiling.across * layout.line_bytes) + layout.a_bytes
    inner, outer = Statements.over(frame), Statements.over(frame)
    inner.use(layout.multiply, (stages, stage + a), (stages, stage + b))
    slots = (slot([layout.step], body) for body in (fetch, tuple(inner.outside), put) if body)
    outer.use(layout.pipeline(region.resident), ZERO + layout.steps, slots=slots)
    return tuple(outer.outside)


def _into_tile(frame: Frame, layout: Layout, sums: Buffer, tile: Buffer, thread: Variable) -> Body:
    tiling, multiply = layout.tiling, layout.multiply
    across, down, in_group = delinearize(thread.index, (tiling.across, tiling.down, GROUP))
    own = Variable("I4", multiply.width // 8), Variable("I5", 2), Variable("I6", 2)
    register = number_of(*own)
    row, column = accumulators(multiply.width).place(in_group, register)
    column += across * multiply.width
    out = Statements.over(frame, *own)
    for part in range(math.prod(layout.phases)):
        phases = delinearize(ZERO + part, layout.phases)
        for block in range(layout.row_blocks):
            sample, *places = layout.places(down * layout.row_blocks + block, row // 8, row % 8)
            axes = zip(places, layout.phases, phases, strict=True)
            places = (place * count + phase for place, count, phase in axes)
            offset = linearize([sample, column, *places], tile.strides)
            number = register + multiply.first(part, block)
            out.put(tile, offset, sums.load(number))
    return tuple(out.outside)


def staged_kernel(frame: Frame, region: StagedMatmul, target: Target) -> Body:
    layout, tile = region.layout, region.tile
    thread = Variable("I9", layout.threads)
    stored = (store.buffer for work in region.works for store in work.stores)
    frame.write_to(buffer for buffer in stored if not buffer.is_on_chip)
    starts, _ = on_chip_starts(tile, region.works)
    for number, (buffer, start) in enumerate(starts.items()):
        frame.place(buffer, f"kept{number}" if number else "tile", ONCHIP, start)
    sums = frame.declare("sum", tile.type, layout.sums, REGISTERS)
    body = cleared(frame, sums) + _main_loop(frame, region, thread, target) + _BARRIER
    body += _into_tile(frame, layout, sums, tile, thread) + _BARRIER
    for work in region.works:
        body += within_block(frame, work, in_one_block(work, layout.threads, tile))
        if any(store.buffer.is_on_chip for store in work.stores):
            body += _BARRIER
    blocks = layout.part.variables.union(*(span.block.variables for span in layout.spans))
    grid = [(GRID, variable) for variable in sorted(blocks, key=str)]
    return enclosed([*grid, (THREAD, thread)], exit_if_idle(frame, blocks, region.writes()) + body)
