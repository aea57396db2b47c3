"""What attention's kernels do with their registers, in either loop: weights, masks and softmax.

Each warpgroup holds 64 lines. Scores stay in the registers that the first matmuls leave them in,
and the weights take their places there.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...grammar.kernels.program import ATOMIC, REDUCE, REGISTERS, SPLIT, Body
from ...ptx_kernels.loops import hopper
from ...ptx_kernels.loops.layouts import accumulators
from ..graph import functions as f
from ..graph.buffers import Buffer, placed_at
from ..graph.expressions import FALSE, TRUE, Expr, apply, below, constant, fma, value_of, where
from ..graph.indices import ZERO, Index, Variable, dense_strides, linearize
from ..graph.problems import PRECISIONS, coordinate
from ..graph.terms import replacing, substitution, walk
from ..graph.types import F32, S32, Type
from ..scheduling.attention_blocks import AttentionBlocks
from ..scheduling.tilings import GROUP, ROWS
from .frames import Frame, enclosed
from .opcodes import opcode
from .rings import run_once
from .staging import cleared
from .statements import NO_STEP, Statements

_HALF, _LANE, _QUAD = Variable("I5", 2), Variable("I6", 2), Variable("I3", 4)
_ROW = frozenset([_HALF])


class Tile(NamedTuple):
    """A thread's part of some columns: each element's register, and its place in the block."""

    out: Statements
    number: Index
    row: Index
    column: Index

    def put(self, registers: Buffer, value: Expr) -> None:
        self.out.put(registers, self.number, value, TRUE, frozenset(self.out.tile))


class Steps:
    """`group` numbers the warpgroup, and `threads` counts the whole block's."""

    def __init__(
        self,
        frame: Frame,
        blocks: AttentionBlocks,
        widths: Sequence[int],
        group: Index,
        threads: int,
    ) -> None:
        self.frame, self.blocks, self.node = frame, blocks, blocks.node
        self.problem = problem = blocks.node.problem
        self._group, self._team = group, Variable("I2", threads // 4)
        self.scores = self.registers("score", [blocks.lines // 2] * len(self.node.pairs))
        # The first weight of a gradient comes last, and needs the second score.
        self.weights = self.scores[::-1][: len(widths)]
        self.sums = self.registers("sum", [width // 2 for width in widths])
        if problem.exponent:
            names = "largest", "total", "fading"
            self._largest, self._total, self._fading = (
                frame.declare(name, problem.type, 2, REGISTERS) for name in names
            )
        if self.node.interior:
            self._interior = frame.declare("interior", S32, 2, REGISTERS)

    def registers(self, name: str, sizes: Sequence[int]) -> list[Buffer]:
        named = zip((f"first{name}", f"second{name}"), sizes, strict=False)
        return [self.frame.declare(own, self.problem.type, size, REGISTERS) for own, size in named]

    def tile(self, columns: int) -> Tile:
        """Each 16 columns have a variable, so that what they share is computed once."""
        digits = Variable("I4", columns // 16), Variable("I1", 2), _HALF, _LANE
        strides = dense_strides([digit.size for digit in digits])
        number = linearize([digit.index for digit in digits], strides)
        thread = self._team.index % (GROUP // 4) * 4 + _QUAD.index
        row, column = accumulators(columns).place(thread, number)
        return Tile(Statements.over(self.frame, *digits), number, self._group * ROWS + row, column)

    def in_quads(self, *parts: Statements) -> Body:
        """Four lanes share a row."""
        body = tuple(item for part in parts for item in part.outside)
        return enclosed([(SPLIT, self._team), (SPLIT, _QUAD)], body) if body else ()

    def _across_quad(self, out: Statements, op: str, x: Expr) -> Expr:
        value = out.value(x)
        result = out.register(x.type, value.varies)
        out.across(REDUCE, opcode(op, x.type), result, value, _QUAD)
        return out.named(result, x.type)

    def started(self) -> Body:
        """Before a block's first step."""
        body = sum((cleared(self.frame, sums) for sums in self.sums), ())
        if self.problem.exponent:
            body += cleared(self.frame, self._largest, self.problem.lowest)
            body += cleared(self.frame, self._total)
        out = Statements.over(self.frame)
        for number, bound in enumerate(self.blocks.interior() if self.node.interior else ()):
            out.put(self._interior, ZERO + number, bound, TRUE, frozenset())
        return *body, *out.outside

    def _placed(self, tile: Tile, known: Mapping[Expr, Expr]) -> Any:
        """Puts a thread's pairs into the node's expressions."""
        blocks = self.blocks
        lines = {blocks.held: blocks.top + tile.row, blocks.streamed: blocks.left + tile.column}
        at_lines = substitution(lines)
        values = {at_lines(term): value for term, value in known.items()}
        values[self.problem.share] = self.scores[0].load(tile.number)
        for number, scores in enumerate(self.scores):
            values[self.problem.score(number)] = scores.load(tile.number)
        replaced = replacing(values)
        return lambda term: replaced(at_lines(term))

    def _inside(self, tile: Tile) -> Expr:
        blocks = self.blocks
        is_held = below(blocks.top + tile.row, self.problem.q_len)
        return below(blocks.left + tile.column, self.problem.kv_len) & is_held

    def _safely(self, tile: Tile, value: Expr, inside: Expr | None = None) -> Expr:
        """It reads no memory for a pair that does not exist, unless that is in bounds anyway."""
        out, needs_mask = tile.out, False
        for term in walk(value):
            if term.op == "load" and _is_always_inside(*term.arguments):
                out.value(term)
            else:
                needs_mask |= term.op in ("load", "checked")
        if not needs_mask:
            return value
        inside = self._inside(tile) if inside is None else inside
        return out.named(out.in_register(out.value(value, inside), value.type), value.type)

    def _vectors(
        self, tile: Tile, vectors: Mapping[Expr, tuple[Buffer, Index]]
    ) -> dict[Expr, Expr]:
        return {term: array.load(start + tile.column) for term, (array, start) in vectors.items()}

    def weighed(
        self,
        pending: Sequence[int] = (),
        vectors: Mapping[Expr, tuple[Buffer, Index]] = {},
        masks_held: bool = False,
    ) -> Body:
        """Turns the scores into weights, or with a softmax into exponentials.

        Each score is ready once no more than its `pending` groups of wgmma run. `vectors` says
        where in shared memory some parts of the weights are, for each streamed line.
        """
        tile = self.tile(self.blocks.lines)
        placed = self._placed(tile, self._vectors(tile, vectors))
        weights = [placed(weight) for weight in self.node.weights]
        weights = self._as_scores_arrive(tile, weights, pending)
        for export in self.node.exports:
            self._export(tile, placed, *export)
        weights = [self._safely(tile, weight) for weight in weights]
        for weight in weights:  # All are computed before any takes a score's place.
            tile.out.value(weight)
        for scores, weight in zip(self.weights, weights, strict=True):
            if weight is not scores.load(tile.number):
                tile.put(scores, weight)
        body = self.in_quads(tile.out) + self._masked(masks_held)
        return body + self._softmax(vectors) if self.problem.exponent else body

    def _as_scores_arrive(
        self, tile: Tile, weights: list[Expr], pending: Sequence[int]
    ) -> list[Expr]:
        """Before each wait, it computes what does not need that score: at first, only the loads."""
        for number, groups in enumerate(pending):
            later = {scores.load(tile.number) for scores in self.scores[number:]}
            for term in walk(*weights):
                if not later.isdisjoint(term.children):
                    later.add(term)
            ready = [x for term in walk(*weights) if term in later for x in term.children]
            ready = [x for x in ready if isinstance(x, Expr) and x not in later and x.type.is_float]
            if number:
                first = self.scores[number - 1].load(tile.number)
                ready = [term for term in ready if first in walk(term)]
            else:
                ready = [term for term in ready if _is_stored_for_each_pair(term)]
            values = {term: self._safely(tile, term) for term in ready}
            for value in values.values():
                tile.out.value(value)
            weights = list(map(replacing(values), weights))
            tile.out.use(hopper.MmaWait(groups))
        return weights

    def _export(self, tile: Tile, placed: Any, buffer: Buffer, place: Index, value: Expr) -> None:
        out, place = tile.out, placed(place)
        inside = self._inside(tile) & below(self.blocks.piece, 1)
        value = self._safely(tile, where(placed(self.node.allowed), placed(value), 0))
        if not buffer.base:
            out.put(buffer, place, value.to(buffer.type), inside, frozenset(out.tile))
            return
        # Those that add to one element first add up their own: a thread, and then a warp's lanes.
        alike = frozenset(out.tile) - place.variables
        value = (
            out.folded("add", where(inside, value, 0), alike) if alike else where(inside, value, 0)
        )
        for lanes, distances in ((_QUAD, (1, 2)), (self._team, (4, 8, 16))):
            if lanes not in place.variables and value.type is F32:
                for distance in distances:
                    value += Expr("SHFL.BFLY", F32, value, constant(distance, S32))
                inside = placed_at(inside, [lanes], [ZERO]) & below(lanes.index % 8, 1)
        inside = placed_at(inside, alike, [ZERO] * len(alike))
        element, term = out.element(buffer, place, inside), out.stored(value, buffer)
        name, when = f"{ATOMIC}.{opcode('add', buffer.type)}", out.condition(inside)
        out.add(frozenset(out.tile) - alike, out.statement(name, element, term, when=when))

    def _masked(self, masks_held: bool) -> Body:
        """Only the steps at an edge of the problem, or of its mask, pay for this."""
        blocks, node, problem = self.blocks, self.node, self.problem
        tile = self.tile(blocks.lines)
        allowed = below(blocks.left + tile.column, problem.kv_len)
        is_whole = below(blocks.left + blocks.lines - 1, problem.kv_len)
        if masks_held:
            allowed = self._inside(tile)
            is_whole &= below(blocks.top + blocks.block_m - 1, problem.q_len)
        if node.allowed is not TRUE and not node.interior:
            is_whole = FALSE
        elif node.allowed is not TRUE:
            first, end = (self._interior.load(ZERO + number) for number in range(2))
            position = value_of(blocks.position, S32)
            is_whole &= (position >= first) & (position + blocks.lines <= end)
        if is_whole is TRUE:
            return ()
        allowed &= self._safely(tile, self._placed(tile, {})(node.allowed))
        neutral = -math.inf if problem.exponent else 0
        for scores in self.weights:
            tile.put(scores, where(allowed, scores.load(tile.number), neutral))
        out = Statements.over(self.frame)
        body = self.in_quads(tile.out)
        run_once(
            out,
            {},
            lambda inner: inner.outside.extend(body),
            TRUE if is_whole is FALSE else ~is_whole,
        )
        return tuple(out.outside)

    def _softmax(self, vectors: Mapping[Expr, tuple[Buffer, Index]]) -> Body:
        problem, tile = self.problem, self.tile(self.blocks.lines)
        out, logit = tile.out, self.scores[0].load(tile.number)
        along_row = frozenset(out.tile) - _ROW
        before, total = self._largest.load(_HALF.index), self._total.load(_HALF.index)
        largest = before.max(self._across_quad(out, "max", out.folded("max", logit, along_row)))
        fading = problem.exp(before - largest, problem.exponent)
        share = problem.exp(logit - largest, problem.exponent)
        if PRECISIONS[problem.precision].bits == 16 and self.node.weights[0] is problem.score(0):
            # This saves an instruction. A huge logit, as from an added mask, would not cancel.
            factor = problem.exponent * f.LOG2_E
            offset = where(largest.eq(problem.lowest), 0, largest * -factor)
            share = apply("quickexp2", fma(logit, factor, offset))
        total = fma(total, fading, out.folded("add", share, along_row))
        out.put(self._fading, _HALF.index, fading, TRUE, _ROW)
        out.put(self._total, _HALF.index, total, TRUE, _ROW)
        out.put(self._largest, _HALF.index, largest, TRUE, _ROW)
        tile.put(self.scores[0], share)
        if self.node.after_softmax is None or self.node.after_softmax is problem.share:
            return self.in_quads(out)
        later = self.tile(self.blocks.lines)
        weight = self._placed(later, self._vectors(later, vectors))(self.node.after_softmax)
        weight = self._safely(later, weight)
        later.put(self.scores[0], weight)
        return self.in_quads(out, later.out)

    def rescaled(self) -> Body:
        """Brings the sums to the scale of the latest exponentials."""
        if not self.problem.exponent:
            return ()
        tile = self.tile(2 * self.sums[0].storage_size)
        tile.put(self.sums[0], self.sums[0].load(tile.number) * self._fading.load(_HALF.index))
        return tuple(tile.out.outside)

    def packed(self, sources: Sequence[Buffer], targets: Sequence[Buffer], type: Type) -> Body:
        """Two to a register, as the tensor cores take their first operand."""
        body = ()
        for source, target in zip(sources, targets, strict=False):
            pair = Variable("I6", source.storage_size // 2)
            out = Statements.over(self.frame, pair)
            halves = (source.load(pair.index * 2 + n) for n in (1, 0))
            word = Expr(f"F2FP.{type.name}", F32, *halves)
            out.put(target, pair.index, word, TRUE, frozenset([pair]))
            body += tuple(out.outside)
        return body

    def scaled(self) -> Body:
        """Turns the sums into the results."""
        problem, node, parts, inverse = self.problem, self.node, [], None
        if problem.exponent:
            out = Statements.over(self.frame, _HALF, NO_STEP)
            total = self._across_quad(out, "add", self._total.load(_HALF.index))
            out.put(self._total, _HALF.index, total, TRUE, _ROW)
            is_narrow = PRECISIONS[problem.precision].bits == 16
            inverse = f.quick_inverse(total) if is_narrow else 1 / total
            inverse = out.value(where(total.eq(0), node.empty_row, inverse * problem.scales[0]))
            parts.append(out)
        for number, (sums, scale) in enumerate(zip(self.sums, problem.scales, strict=True)):
            tile = self.tile(2 * sums.storage_size)
            factor = tile.out.named(inverse, problem.type) if inverse else scale
            value = sums.load(tile.number) * factor
            if node.epilogues:
                placed, inside = self._in_result(number, tile)
                value = replacing({problem.sum: value})(placed(node.epilogues[number]))
                value = (
                    value.arguments[0] if value.op == "cast" and value.type.bits == 16 else value
                )
                value = self._safely(tile, value.to(problem.type), inside)
            tile.put(sums, value)
            parts.append(tile.out)
        return self.in_quads(*parts)

    def _in_result(self, number: int, tile: Tile) -> tuple[Any, Expr]:
        """Puts a thread's elements of a result into an expression, and says which exist."""
        blocks, width = self.blocks, self.problem.widths[number]
        held = blocks.top + tile.row
        column = blocks.piece * 2 * self.sums[number].storage_size + tile.column
        inside = below(held, self.problem.q_len) & below(column, width)
        return substitution({blocks.held: held, coordinate(width): column}), inside

    def statistics_stored(self) -> Body:
        """A softmax's largest logit and its denominator, once the sums are `scaled`."""
        if not self.problem.exponent:
            return ()
        blocks, out = self.blocks, Statements.over(self.frame, _HALF, NO_STEP)
        held = blocks.top + self.tile(16).row
        once = below(held, self.problem.q_len) & below(_QUAD.index + blocks.piece, 1)
        for number, registers in enumerate((self._largest, self._total), 1):
            at = placed_at(self.node.places[number], [blocks.held], [held])
            out.put(self.node.results[number], at, registers.load(_HALF.index), once, _ROW)
        return self.in_quads(out)

    def stored(self, number: int) -> Body:
        """Each thread stores its own elements of one result."""
        result, sums = self.node.results[number], self.sums[number]
        tile = self.tile(2 * sums.storage_size)
        placed, inside = self._in_result(number, tile)
        at = placed(self.node.places[number])
        value = sums.load(tile.number).to(result.type)
        tile.out.put(result, at, value, inside, frozenset(tile.out.tile))
        return self.in_quads(tile.out)


def _is_stored_for_each_pair(term: Expr) -> bool:
    """Whether it is a load from global memory, whose latency the scores' matmul can hide."""
    term = term.arguments[0] if term.op == "cast" else term
    return term.op == "load" and not term.arguments[0].is_on_chip


def _is_always_inside(buffer: Buffer, offset: Index) -> bool:
    is_inside = offset.low >= 0 and offset.high < buffer.storage_size and not offset.is_from_data
    return buffer.is_on_chip or is_inside
