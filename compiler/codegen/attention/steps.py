"""What attention's kernels do with their registers, in either loop: weights, masks and softmax.

Each warpgroup holds 64 lines. Scores stay in the registers that the first matmuls leave them in,
and the weights take their places there.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ....grammar.kernels.program import ATOMIC, REGISTERS, SPLIT, Body
from ....ptx_kernels.loops import hopper
from ....ptx_kernels.loops.layouts import accumulators
from ...fusion.attention.softmaxes import unrounded
from ...graph import functions as f
from ...graph.buffers import Buffer, placed_at
from ...graph.expressions import FALSE, TRUE, Expr, all_of, apply, below, fma, value_of, where
from ...graph.indices import ZERO, Index, Variable, number_of
from ...graph.problems import PRECISIONS, coordinate
from ...graph.terms import replacing, substitution, walk
from ...graph.types import F32, S32
from ...scheduling.attention_blocks import AttentionBlocks
from ...scheduling.tiling.tilings import GROUP, ROWS
from ..frames import Frame, enclosed
from ..opcodes import opcode
from ..rings import run_once
from ..staging import cleared, packed
from ..statements import NO_STEP, Statements, Value

_HALF, _LANE, _QUAD = Variable("I5", 2), Variable("I6", 2), Variable("I3", 4)
_ROW = frozenset([_HALF])
# Some parts of the weights, and where in shared memory they start, one for each streamed line.
Vectors = Mapping[Expr, tuple[Buffer, Index]]


class _TileStatements(Statements):
    def load(self, buffer: Buffer, offset: Index, mask: Expr) -> Value:
        """The vectors in shared memory are written for every line, and so need no guard."""
        if buffer.is_on_chip:
            return self.loaded(buffer, self.element(buffer, offset, TRUE), TRUE)
        return super().load(buffer, offset, mask)


class Tile(NamedTuple):
    """A thread's part of some columns: each element's register, and its place in the block."""

    out: Statements
    number: Index
    row: Index
    column: Index
    inside: Expr  # whether the element exists. Nothing is read for one that does not.
    placed: Callable[[Any], Any]  # puts the element's coordinates into one of the node's terms

    def put(self, registers: Buffer, value: Expr) -> None:
        self.out.put(registers, self.number, value)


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

    def tile(self, columns: int, across: Variable | None = None, left: Index = ZERO) -> Tile:
        """Its columns may stand for those of a variable, from `left` on."""
        # Each 16 columns have a variable of their own, so that what they share is computed once.
        digits = Variable("I4", columns // 16), Variable("I1", 2), _HALF, _LANE
        number = number_of(*digits)
        thread = self._team.index % (GROUP // 4) * 4 + _QUAD.index
        row, column = accumulators(columns).place(thread, number)
        row += self._group * ROWS
        places = {self.blocks.held: self.blocks.top + row} | (
            {across: left + column} if across else {}
        )
        guards = [(below(at, variable.size), at.variables) for variable, at in places.items()]
        inside = all_of(guard for guard, _ in guards)
        out = _TileStatements(self.frame, NO_STEP, digits, guards)
        return Tile(out, number, row, column, inside, substitution(places))

    def _pairs(self, vectors: Vectors) -> Tile:
        """A step's. In what it places, the scores and the vectors are those that the thread has."""
        tile = self.tile(self.blocks.lines, self.blocks.streamed, self.blocks.left)
        values = {self.problem.share: self.scores[0].load(tile.number)}
        for number, scores in enumerate(self.scores):
            values[self.problem.score(number)] = scores.load(tile.number)
        for term, (array, start) in vectors.items():
            values[term] = array.load(start + tile.column)
        replaced = replacing(values)
        return tile._replace(placed=lambda term: tile.placed(replaced(term)))

    def _results(self, number: int) -> Tile:
        width = 2 * self.sums[number].storage_size
        return self.tile(width, coordinate(self.problem.widths[number]), self.blocks.piece * width)

    def in_quads(self, *parts: Statements) -> Body:
        """Four lanes share a row."""
        body = tuple(item for part in parts for item in part.outside)
        return enclosed([(SPLIT, self._team), (SPLIT, _QUAD)], body) if body else ()

    def _across_quad(self, out: Statements, op: str, x: Expr) -> Expr:
        return out.named(out.reduced(op, x.type, out.value(x), _QUAD), x.type)

    def started(self) -> Body:
        """Before a block's first step."""
        body = sum((cleared(self.frame, sums) for sums in self.sums), ())
        if self.problem.exponent:
            body += cleared(self.frame, self._largest, self.problem.type.lowest)
            body += cleared(self.frame, self._total)
        out = Statements.over(self.frame)
        for number, bound in enumerate(self.blocks.interior() if self.node.interior else ()):
            out.put(self._interior, ZERO + number, bound)
        return *body, *out.outside

    def weighed(self, pending: Sequence[int], vectors: Vectors, masks_held: bool = False) -> Body:
        """Turns the scores into weights, or with a softmax into exponentials.

        Each score is ready once no more than its `pending` groups of wgmma run, if any are given.
        """
        tile = self._pairs(vectors)
        weights = [tile.placed(weight) for weight in self.node.weights]
        for number, groups in enumerate(pending):
            for term in self._known_before(number, tile, weights):
                tile.out.value(term)
            tile.out.use(hopper.MmaWait(groups))
        for export in self.node.exports:
            self._export(tile, *export)
        for weight in weights:  # All are computed before any takes a score's place.
            tile.out.value(weight)
        for scores, weight in zip(self.weights, weights, strict=True):
            if weight is not scores.load(tile.number):
                tile.put(scores, weight)
        body = self.in_quads(tile.out) + self._masked(masks_held)
        return body + self._softmax(vectors) if self.problem.exponent else body

    def _known_before(self, number: int, tile: Tile, weights: Sequence[Expr]) -> list[Expr]:
        """The parts of the weights to compute while a score's matmul runs."""
        terms = walk(*weights)
        later = {scores.load(tile.number) for scores in self.scores[number:]}
        for term in terms:
            if not later.isdisjoint(term.children):
                later.add(term)
        parts = (part for term in terms if term in later for part in term.children)
        parts = [x for x in parts if isinstance(x, Expr) and x not in later and x.type.is_float]
        if not number:  # Anything but a load would need too many registers.
            return [part for part in parts if _is_load(part)]
        return [part for part in parts if self.scores[0].load(tile.number) in walk(part)]

    def _export(self, tile: Tile, buffer: Buffer, place: Index, value: Expr) -> None:
        out, place = tile.out, tile.placed(place)
        inside = tile.inside & below(self.blocks.piece, 1)
        value = where(tile.placed(self.node.allowed), tile.placed(value), 0)
        if not buffer.base:
            out.put(buffer, place, value.to(buffer.type), inside)
            return
        # Those that add to one element first add up their own: a thread, and then a warp's lanes.
        alike, value = frozenset(out.tile) - place.variables, where(inside, value, 0)
        value = out.folded("add", value, alike) if alike else value
        for lanes, distances in ((_QUAD, (1, 2)), (self._team, (4, 8, 16))):
            if lanes not in place.variables and value.type is F32:
                for distance in distances:
                    value += Expr("SHFL.BFLY", F32, value, value_of(distance))
                inside = placed_at(inside, [lanes], [ZERO]) & below(lanes.index % 8, 1)
        inside = placed_at(inside, alike, [ZERO] * len(alike))
        element, term = out.element(buffer, place, TRUE), out.stored(value, buffer)
        name, when = f"{ATOMIC}.{opcode('add', buffer.type)}", out.condition(inside)
        out.add(frozenset(out.tile) - alike, out.statement(name, element, term, when=when))

    def _masked(self, masks_held: bool) -> Body:
        """Only the steps at an edge of the problem, or of its mask, pay for this."""
        blocks, node, problem, tile = self.blocks, self.node, self.problem, self._pairs({})
        allowed = below(blocks.left + tile.column, problem.kv_len)
        is_whole = below(blocks.left + blocks.lines - 1, node.end or problem.kv_len)
        if masks_held:
            allowed = tile.inside
            is_whole &= below(blocks.top + blocks.block_m - 1, problem.q_len)
        if node.allowed is not TRUE and not node.interior:
            is_whole = FALSE
        elif node.allowed is not TRUE:
            first, end = (self._interior.load(ZERO + number) for number in range(2))
            position = value_of(blocks.position, S32)
            is_whole &= (position >= first) & (position + blocks.lines <= end)
        if is_whole is TRUE:
            return ()
        allowed &= tile.placed(node.allowed)
        neutral = -math.inf if problem.exponent else 0
        for weights in self.weights:
            tile.put(weights, where(allowed, weights.load(tile.number), neutral))
        out, is_partial = Statements.over(self.frame), TRUE if is_whole is FALSE else ~is_whole
        run_once(out, {}, lambda inner: inner.extend(self.in_quads(tile.out)), is_partial)
        return tuple(out.outside)

    def _softmax(self, vectors: Vectors) -> Body:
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
            offset = where(largest.eq(problem.type.lowest), 0, largest * -factor)
            share = apply("quickexp2", fma(logit, factor, offset))
        total = fma(total, fading, out.folded("add", share, along_row))
        out.put(self._fading, _HALF.index, fading, varies=_ROW)
        out.put(self._total, _HALF.index, total, varies=_ROW)
        out.put(self._largest, _HALF.index, largest, varies=_ROW)
        tile.put(self.scores[0], share)
        if self.node.after_softmax is None or self.node.after_softmax is problem.share:
            return self.in_quads(out)
        later = self._pairs(vectors)
        later.put(self.scores[0], later.placed(self.node.after_softmax))
        return self.in_quads(out, later.out)

    def rescaled(self) -> Body:
        """Brings the sums to the scale of the latest exponentials."""
        if not self.problem.exponent:
            return ()
        tile = self.tile(2 * self.sums[0].storage_size)
        tile.put(self.sums[0], self.sums[0].load(tile.number) * self._fading.load(_HALF.index))
        return tuple(tile.out.outside)

    def packed_weights(self, shares: Sequence[Buffer]) -> Body:
        pairs = zip(self.weights, shares, strict=True)
        type = PRECISIONS[self.problem.precision]
        return sum((packed(self.frame, *pair, type) for pair in pairs), ())

    def scaled(self) -> Body:
        """Turns the sums into the results."""
        problem, node, parts, inverse = self.problem, self.node, [], None
        if problem.exponent:
            out = Statements.over(self.frame, _HALF, NO_STEP)
            total = self._across_quad(out, "add", self._total.load(_HALF.index))
            out.put(self._total, _HALF.index, total)
            is_narrow = PRECISIONS[problem.precision].bits == 16
            inverse = f.quick_inverse(total) if is_narrow else 1 / total
            inverse = out.value(where(total.eq(0), node.empty_row, inverse * problem.scales[0]))
            parts.append(out)
        for number, (sums, scale) in enumerate(zip(self.sums, problem.scales, strict=True)):
            tile = self._results(number)
            factor = tile.out.named(inverse, problem.type) if inverse else scale
            value = sums.load(tile.number) * factor
            if node.epilogues:
                value = replacing({problem.sum: value})(tile.placed(node.epilogues[number]))
                value = unrounded(value).to(problem.type)  # The store rounds.
            tile.put(sums, value)
            parts.append(tile.out)
        return self.in_quads(*parts)

    def statistics_stored(self) -> Body:
        """A softmax's largest logit and its denominator, once the sums are `scaled`."""
        if not self.problem.exponent:
            return ()
        blocks, out = self.blocks, Statements.over(self.frame, _HALF, NO_STEP)
        held = blocks.top + self.tile(16).row
        once = below(held, self.problem.q_len) & below(_QUAD.index + blocks.piece, 1)
        for number, registers in enumerate((self._largest, self._total), 1):
            at = placed_at(self.node.places[number], [blocks.held], [held])
            out.put(self.node.results[number], at, registers.load(_HALF.index), once)
        return self.in_quads(out)

    def stored(self, number: int) -> Body:
        """Each thread stores its own elements of one result."""
        result, tile = self.node.results[number], self._results(number)
        at, value = tile.placed(self.node.places[number]), self.sums[number].load(tile.number)
        tile.out.put(result, at, value.to(result.type), tile.inside)
        return self.in_quads(tile.out)


def _is_load(term: Expr) -> bool:
    """Whether it is one from global memory, whose latency the scores' matmul can hide."""
    term = term.arguments[0] if term.op == "cast" else term
    return term.op == "load" and not term.arguments[0].is_on_chip
