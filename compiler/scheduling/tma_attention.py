"""A region of attention in TMA's loop: the boxes that it moves, and the copies that it needs."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...ptx_kernels.launching import ceil_div
from ...runtime.tensor_maps import TensorMap
from ..fusion.work import instruction_count, loads
from ..graph.buffers import Buffer
from ..graph.builder import GraphBuilder
from ..graph.expressions import TRUE, Expr
from ..graph.indices import ZERO, Index, Indices, Quotient, Remainder, Variable, linearize
from ..graph.nodes import Attention, Map
from ..graph.operators.attention import zeros_to_add_to
from ..graph.problems import PRECISIONS, coordinate
from ..graph.terms import Term, walk
from ..graph.types import F32, S32
from ..target import Target
from .attention_blocks import AttentionBlocks, TiledAttention
from .schedules import Footprint
from .tiling.tma_operands import padded_copy
from .tma_sweeps import WARP_ROWS, TmaFacts, TmaSizes, TmaSweep

_MOST_VECTORS = 4


class Lines(NamedTuple):
    """An array of lines as TMA sees it. Several heads may take turns along the lines."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]  # the matrices, the lines, the heads if several take turns, and a line
    strides: tuple[int, ...]  # of all but the last
    matrix: Index

    @property
    def group(self) -> int:
        return self.shape[2] if len(self.shape) > 3 else 1

    def tensor_map(self, box_rows: int) -> TensorMap:
        size = self.buffer.type.size
        strides = tuple(stride * size for stride in self.strides)
        return TensorMap(size, self.shape, strides, box_rows, self.offset * size, group=self.group)

    def coordinates(self, line: Index, k: Index) -> Indices:
        """The fastest comes first. The line is a multiple of the group."""
        heads = (ZERO,) if self.group > 1 else ()
        return k, *heads, line // self.group, self.matrix


def as_lines(buffer: Buffer, offset: Index, line: Variable, size: int) -> Lines | None:
    """None if TMA cannot move them."""
    k = coordinate(size)
    if buffer.type.bits != 16 or not buffer.memory.aligned or buffer.memory.layout:
        return None
    if offset.is_from_data or size > 1 and offset.step(k) != 1:
        return None
    terms = [(atom, stride) for atom, stride in offset.terms if atom is not k]
    if any(stride < 0 or stride % 8 for _, stride in terms) or offset.constant % 8:
        return None
    own = {atom: stride for atom, stride in terms if line in atom.variables}
    group = max((x.divisor for x in own if isinstance(x, Quotient | Remainder)), default=1)
    if own.keys() == {line} or line.size == 1:
        axes = {"shape": (line.size,), "strides": (own.get(line, 8),)}
    elif own.keys() == {Quotient(line.index, group), Remainder(line.index, group)}:
        if WARP_ROWS % group or line.size % group:
            return None
        strides = own[Quotient(line.index, group)], own[Remainder(line.index, group)]
        axes = {"shape": (line.size // group, group), "strides": strides}
    else:
        return None
    # All the other axes become one, whose matrices may overlap.
    rest = Index(tuple(term for term in terms if term[0] not in own), 0)
    step = math.gcd(*(stride for _, stride in rest.terms)) or 8
    shape, strides = (rest.high // step + 1, *axes["shape"], size), (step, *axes["strides"])
    return Lines(buffer, offset.constant, shape, strides, rest // step)


def _loaded_lines(node: Attention, value: Expr, line: Variable, size: int) -> Lines | None:
    is_plain = value.op == "load" and value.type is PRECISIONS[node.problem.precision]
    return as_lines(*value.arguments, line, size) if is_plain else None  # pyright: ignore[reportCallIssue]


def _operands(node: Attention) -> Iterator[tuple[Expr, Variable, int]]:
    """The held ones, the streamed ones and the summed ones, each with its lines and their size."""
    _, _, held, streamed, _ = node.problem.variables
    for side, line in enumerate((held, streamed)):
        for pair, depth in zip(node.pairs, node.problem.depths, strict=True):
            yield pair[side], line, depth
    for value, width in zip(node.summed, node.problem.widths, strict=True):
        yield value, streamed, width


def _outer_variables(node: Attention, value: Expr) -> list[Variable]:
    return [variable for variable in node.problem.variables[:2] if variable in value.variables]


def copied_bytes(node: Attention) -> int:
    """Of the operands that TMA cannot load as they are."""
    return sum(
        2 * size * math.prod(variable.size for variable in (*_outer_variables(node, value), line))
        for value, line, size in dict.fromkeys(_operands(node))
        if not _loaded_lines(node, value, line, size)
    )


def _copy(builder: GraphBuilder, node: Attention, value: Expr, line: Variable, size: int) -> Lines:
    variables = *_outer_variables(node, value), line, coordinate(size)
    made = padded_copy(builder, value.to(PRECISIONS[node.problem.precision]), variables, 8)
    offset = linearize([variable.index for variable in variables], made.strides)
    lines = as_lines(made.buffer, offset, line, size)
    assert lines
    return lines


def _roots(node: Attention) -> list[Expr]:
    later = [] if node.after_softmax is None else [node.after_softmax]
    return [*node.weights, *later, *(value for _, _, value in node.exports)]


def line_vectors(node: Attention) -> list[Expr]:
    """The largest parts of the weights that read memory, and vary only with the streamed line.

    A warp of the producer computes those, and hands them on with each stage.
    """
    _, _, held, streamed, _ = node.problem.variables
    of_scores: set[Term] = set()
    for term in walk(*_roots(node)):
        if term.op in ("score", "share") or not of_scores.isdisjoint(term.children):
            of_scores.add(term)
    vectors: list[Expr] = []

    def is_vector(term: Term) -> bool:
        if term in of_scores or held in term.variables or streamed not in term.variables:
            return False
        if isinstance(term, Expr) and term.type is F32 and loads(term):
            vectors.append(term)
            return True
        return False

    walk(*_roots(node), skips=is_vector)
    return list(dict.fromkeys(vectors))[:_MOST_VECTORS]


def facts_of(node: Attention) -> TmaFacts:
    pair = set(node.problem.variables[2:4])
    terms = walk(*_roots(node))
    pair_loads = sum(term.op == "load" and pair <= term.variables for term in terms)
    of_one_line = [term for term in terms if term.variables and not pair <= term.variables]
    instructions = instruction_count(*_roots(node)) - instruction_count(*of_one_line) // 2
    return TmaFacts(node.problem, len(line_vectors(node)), min(instructions, 30), pair_loads)


class TmaAttention(TiledAttention):
    sizes: TmaSizes
    held: tuple[Lines, ...]  # one for each score
    streamed: tuple[Lines, ...]  # one for each score
    summed: tuple[Lines, ...]  # unless those are the streamed ones
    twin_sums: Buffer | None  # [sample, head, 16 lines, 8 coordinates, line, coordinate]
    counter: Buffer | None  # from which the blocks draw their tiles, if those differ in length

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        node = self.anchor
        others = node.rewritten(lambda term: term, pairs=(), summed=()).inputs
        buffers = {*others, *(lines.buffer for lines in (*self.held, *self.streamed, *self.summed))}
        buffers.update(own.base for own in (self.twin_sums, self.counter) if own and own.base)
        return tuple(sorted(buffers, key=lambda buffer: buffer.id))

    def writes(self) -> Iterator[tuple[Buffer, Index, Expr]]:
        yield from super().writes()
        for own in filter(None, (self.twin_sums, self.counter)):
            yield own, own.place, TRUE

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.sizes.threads, self.sizes.launch_registers, self.sizes.shared_bytes)


def _add_twin(builder: GraphBuilder, node: Attention, sums: Buffer) -> None:
    assert node.twin
    sample, head, line, k = node.twin_lines
    at = sample, head, line // WARP_ROWS, k // 8, line % WARP_ROWS, k % 8
    body = (sums.load(linearize(at, sums.strides)) * node.problem.scales[0]).to(node.twin.type)
    builder.serves = None  # It may join the kernel that reads it.
    builder.add(Map, output=node.twin, space=node.twin.shape, body=body, place=node.twin.place)


def add_tma_region(builder: GraphBuilder, node: Attention, sweep: TmaSweep, target: Target) -> None:
    problem = node.problem
    sizes = TmaSizes(facts_of(node), sweep, target)
    blocks = AttentionBlocks(node, sizes.block_m, sweep.lines, sizes.pieces, target)
    operands = list(_operands(node))
    arrays = {
        operand: _loaded_lines(node, *operand) or _copy(builder, node, *operand)
        for operand in dict.fromkeys(operands)
    }
    lines = tuple(arrays[operand] for operand in operands)
    twin_sums = None
    if sweep.takes_twin:
        tiles = ceil_div(problem.kv_len, WARP_ROWS), ceil_div(problem.depths[0], 8)
        shape = problem.batch, problem.heads, *tiles, WARP_ROWS, 8
        twin_sums = zeros_to_add_to(builder, F32, shape)
    # Tiles that shorten evenly can be dealt out beforehand, which saves clearing a counter.
    is_irregular = blocks.sections > 1 or any(x.op == "load" for x in walk(*node.bounds))
    draws = node.bounds and is_irregular and sizes.tiles > target.multiprocessors * sweep.resident
    counter = zeros_to_add_to(builder, S32, (1,)) if draws else None
    scores = len(node.pairs)
    region = TmaAttention(
        origins=node.origins,
        anchor=node,
        blocks=blocks,
        sizes=sizes,
        held=lines[:scores],
        streamed=lines[scores : 2 * scores],
        summed=lines[2 * scores :] if sizes.sums_others else (),
        twin_sums=twin_sums,
        counter=counter,
    )
    builder.nodes.append(region)
    if twin_sums:
        _add_twin(builder, node, twin_sums)
