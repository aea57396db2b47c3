"""Writes a matmul's kernel in the staged loop: its loads, and its epilogue in shared memory."""

import math
from collections.abc import Sequence

from ...grammar.kernels import Kernel, Statement
from ...grammar.kernels.program import BARRIER, GRID, ONCHIP, REGISTERS, THREAD, Body
from ...ptx_kernels.loops.staged import CHUNK
from ..fusion.work import Work
from ..graph.expressions import TRUE, Expr, apply, below, constant
from ..graph.indices import ZERO, Index, Variable, delinearize, linearize
from ..graph.nodes import Node
from ..graph.operators.matmul import at
from ..scheduling.loops import in_one_block
from ..scheduling.tilings import GROUP, Layout
from .frames import Frame, enclosed
from .loops import within_block
from .staging import Operand, filled, slot, zero_unless
from .statements import NO_STEP, Statements

_THREAD = "I9"


def step_of(layout: Layout) -> Variable:
    return Variable("I8", layout.steps)


def operands(layout: Layout, node: Node, arch: int) -> tuple[Operand, Operand]:
    """Of one step."""
    rounding = "F2F.TF32.RN" if arch >= 90 else "F2F.TF32"  # Only the first is one instruction.
    problem, tiling, (batch, filters, *spans) = layout.problem, layout.tiling, layout.spans
    first, *steps = delinearize(step_of(layout).index, layout.step_shape)
    first = (layout.part * layout.step_shape[0] + first) * layout.depth
    group = filters.block // (filters.blocks // problem.groups)
    own = list(zip(layout.patches, spans, steps, strict=True))

    def kept(inside: Expr, value: Expr) -> Expr:
        value = zero_unless(inside, value.to(layout.type))
        return apply(rounding, value) if layout.precision == "tf32" else value

    def a(line: Index, k: Index) -> Expr:
        sample, *rest = delinearize(line, layout.patch_shape)
        indices = [batch.origin + sample, group * problem.channels + first + k]
        inside = below(indices[0], problem.batch) & below(first + k, problem.channels)
        for (patch, span, step), phase, place in zip(own, rest[::2], rest[1::2], strict=True):
            index, exists = patch.place(span, step, phase, place)
            indices, inside = [*indices, index], inside & exists
        return kept(inside, at(node.body.arguments[0], problem.a_variables, indices))

    def b(line: Index, k: Index) -> Expr:
        number, column = line // tiling.width, line % tiling.width
        indices = [batch.origin, filters.origin + column, first + k]
        inside = below(column, filters.size) & below(indices[1], problem.shape[1])
        inside &= below(first + k, problem.channels) & below(number, math.prod(layout.tap_shape))
        taps = delinearize(number % math.prod(layout.tap_shape), layout.tap_shape)
        for (patch, span, step), tap in zip(own, taps, strict=True):
            index, exists = patch.tap(span, step, tap)
            indices, inside = [*indices, index], inside & exists
        return kept(inside, at(node.body.arguments[1], problem.b_variables, indices))

    return (
        Operand(a, layout.a_lines, max(tiling.chunks, 2), layout.type, layout.swizzled),
        Operand(
            b, layout.b_lines, tiling.chunks, layout.type, layout.swizzled, not layout.shares_b
        ),
    )


def _main_loop(
    frame: Frame, layout: Layout, pair: Sequence[Operand], copies: bool, resident: int
) -> Body:
    tiling, step, thread = layout.tiling, step_of(layout), Variable(_THREAD, layout.threads)
    size = min(tiling.stages, step.size) * layout.stage_bytes
    stages = frame.declare("stages", layout.type, size // layout.type.size, ONCHIP)
    stage, starts = step.index % tiling.stages * layout.stage_bytes, (0, layout.a_bytes)
    fills = (
        filled(frame, x, stages, stage + y, thread, copies)
        for x, y in zip(pair, starts, strict=True)
    )
    fetch, put = (sum(parts, ()) for parts in zip(*fills, strict=True))
    across, down = delinearize(thread.index // GROUP, (tiling.across, tiling.down))
    run = ZERO if tiling.unit == "wgmma" else thread.index % GROUP // 32 * 2
    a = layout.a_offset(down * layout.row_blocks, run)
    b = across * (tiling.width // tiling.across * layout.line_bytes) + layout.a_bytes
    inner, outer = (Statements(frame, NO_STEP, (NO_STEP,), ()) for _ in range(2))
    inner.use(layout.multiply, (stages, stage + a), (stages, stage + b))
    slots = (slot([step], x) for x in (fetch, tuple(inner.outside), put) if x)
    outer.use(layout.pipeline(resident), ZERO + step.size, slots=slots)
    return tuple(outer.outside)


def cleared(frame: Frame, registers: Node, start: Expr | None = None) -> Body:
    each = Variable("I6", registers.storage_size)
    out = Statements(frame, NO_STEP, (each,), ())
    start = constant(0, registers.type) if start is None else start
    out.put(registers, each.index, start, TRUE, frozenset([each]))
    return tuple(out.outside)


def _into_tile(frame: Frame, layout: Layout, sums: Node, tile: Node) -> Body:
    tiling, thread, multiply = layout.tiling, Variable(_THREAD, layout.threads), layout.multiply
    across, down, warp, row, pair = delinearize(thread.index, (tiling.across, tiling.down, 4, 8, 4))
    own = Variable("I4", multiply.width // 8), Variable("I5", 2), Variable("I6", 2)
    eighth, half, lane = (x.index for x in own)
    column = across * multiply.width + eighth * 8 + pair * 2 + lane
    out = Statements(frame, NO_STEP, own, ())
    for part in range(math.prod(layout.phases)):
        for block in range(layout.row_blocks):
            sample, *places = layout.places(down * layout.row_blocks + block, warp * 2 + half, row)
            phases = zip(
                places, layout.phases, delinearize(ZERO + part, layout.phases), strict=True
            )
            place = linearize([sample, column, *(x * n + y for x, n, y in phases)], tile.strides)
            number = eighth * 4 + half * 2 + lane + multiply.first(part, block)
            out.put(tile, place, Expr("load", sums.type, sums, number), TRUE, frozenset(own))
    return tuple(out.outside)


def staged_kernel(
    layout: Layout,
    pair: Sequence[Operand],
    tile: Node,
    epilogue: Sequence[Work],
    copies: bool,
    resident: int,
) -> tuple[Kernel, list[Node]]:
    """The epilogue's works run one after another, on the tile and on what they keep beside it."""
    frame, barrier, end = Frame(), (Statement(BARRIER),), 0
    kept = [x.node for work in epilogue for x in work.stores]
    frame.write_to(x for x in kept if x.base)
    for number, node in enumerate([tile, *(x for x in kept if not x.base)]):
        frame.place(node, f"kept{number}" if number else "tile", ONCHIP, end)
        end += -(-node.storage_size * node.type.size // CHUNK) * CHUNK
    sums = frame.declare("sum", tile.type, layout.sums, REGISTERS)
    body = cleared(frame, sums) + _main_loop(frame, layout, pair, copies, resident)
    body += barrier + _into_tile(frame, layout, sums, tile) + barrier
    for work in epilogue:
        body += within_block(frame, work, in_one_block(work, layout.threads))
        body += barrier * any(not x.node.base for x in work.stores)
    blocks = layout.part.variables.union(*(x.block.variables for x in layout.spans))
    loops = [(GRID, x) for x in sorted(blocks, key=lambda x: x.name)]
    return frame.kernel(enclosed([*loops, (THREAD, Variable(_THREAD, layout.threads))], body))
