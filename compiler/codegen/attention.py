"""Writes a kernel of attention, or of its gradients, in the staged loop.

Each warpgroup holds 64 lines. Scores stay in the registers that the first matmuls leave them in.
In 16 bits the weights go from there into the next matmuls, and otherwise through shared memory.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...grammar.kernels import Statement
from ...grammar.kernels.program import BARRIER, GRID, ONCHIP, REDUCE, REGISTERS, SPLIT, THREAD, Body
from ...ptx_kernels.loops import Multiply, Pipeline, Term
from ...ptx_kernels.loops.staged import ATOM, CHUNK, LINE, plane_bytes
from ..fusion.work import loads
from ..graph.buffers import Buffer, placed_at
from ..graph.expressions import TRUE, Expr, as_index, below, fma, masked
from ..graph.indices import ZERO, Index, Variable
from ..graph.operators.attention import inverse_or_zero
from ..graph.operators.masks import BAND
from ..graph.problems import coordinate
from ..graph.terms import rewriter, substitution
from ..graph.types import F32
from ..scheduling.attention import TiledAttention
from ..scheduling.operands import Operand
from ..scheduling.tilings import GROUP
from ..target import Target
from .frames import Frame, enclosed
from .opcodes import opcode
from .staging import cleared, filled, slot
from .statements import NO_STEP, Statements

_HALF, _LANE = Variable("I5", 2), Variable("I6", 2)
_QUAD = Variable("I3", 4)
Address = tuple[Buffer, Index]  # so many bytes into an array on the chip


class _Writer:
    def __init__(self, frame: Frame, region: TiledAttention, target: Target) -> None:
        self.frame, self.region, self.target = frame, region, target
        self.blocks, self.node = region.blocks, region.blocks.node
        self.sizes = sizes = region.blocks.sizes
        self.problem, self.sweep = sizes.problem, sizes.sweep
        self.thread = Variable("I9", self.sweep.groups * GROUP)
        self.team = Variable("I2", sizes.block_m // 2)
        self.row = self.team.index // 8 * 16 + _HALF.index * 8 + self.team.index % 8
        self._end = 0
        lines = self.sweep.lines
        weights = len(self.node.weights)
        self.scores = self._registers("score", [lines // 2] * len(self.node.pairs))
        self.sums = self._registers("sum", [width // 2 for width in sizes.widths])
        # A softmax's largest logit, and its total.
        self.state = self._registers("state", [2, 2] if self.problem.exponent else [])
        if sizes.is_narrow:
            self.shares = self._registers("share", [lines // 4] * weights)
        else:
            size = sizes.chunks(lines) * plane_bytes(sizes.block_m)
            self.shares = [self._on_chip(f"shares{n}", size) for n in range(weights)]

    def _registers(self, name: str, sizes: Sequence[int]) -> list[Buffer]:
        named = zip((f"first{name}", f"second{name}"), sizes, strict=False)
        return [self.frame.declare(own, self.problem.type, size, REGISTERS) for own, size in named]

    def _on_chip(self, name: str, size: int) -> Buffer:
        type = self.sizes.type
        self._end += size
        return self.frame.declare(name, type, size // type.size, ONCHIP, self._end - size)

    def _steps(self) -> list[Index]:
        """Where this block's steps end, and where they start if some are left out."""
        blocks, count, lines = self.blocks, self.blocks.step.size, self.sweep.lines
        if not self.node.bounds:
            return [ZERO + count]

        def of_bands(bound: Expr, within: int, neutral: int) -> Iterator[Expr]:
            for top in (blocks.top + start for start in range(0, self.sizes.block_m, BAND)):
                line = placed_at(bound, [blocks.held], [top + within])
                yield masked(below(top, self.problem.q_len), line, neutral)

        first = functools.reduce(Expr.min, of_bands(self.node.bounds[0], 0, count * lines)) + 0
        end = functools.reduce(Expr.max, of_bands(self.node.bounds[1], BAND - 1, 0)) + (lines - 1)
        steps = ((line >> lines.bit_length() - 1).min(count) for line in (end, first))
        return [as_index(step, count + 1) for step in steps]

    def _fills(
        self, operands: Sequence[Operand], name: str, stages: int
    ) -> tuple[Body, Body, list[Address]]:
        """Also gives each operand's address. Equal operands come only once."""
        distinct = dict.fromkeys(operands)
        *starts, size = 0, *itertools.accumulate(operand.size for operand in distinct)
        array = self._on_chip(name, stages * size)
        stage = self.blocks.step.index % stages * size
        places = {operand: stage + start for operand, start in zip(distinct, starts, strict=True)}
        fetch = put = ()
        for operand, place in places.items():
            fills = filled(self.frame, operand, array, place, self.thread, self.target.arch >= 80)
            fetch += fills[0]
            put += fills[1]
        return fetch, put, [(array, places[operand]) for operand in operands]

    def _multiplied(self, sums: Buffer, a: Address, b: Address, left: int, right: Operand) -> Body:
        """A has `left` chunks. The sums are scores, or else A is the weights."""
        unit, is_score = self.sweep.unit, sums in self.scores
        turned = self.sizes.is_narrow and not is_score
        width = 2 * sums.storage_size
        width = width if unit == "wgmma" else math.gcd(width, 64 if self.sizes.is_narrow else 32)
        line = LINE if right.swizzled else CHUNK
        held = right._replace(lines=self.sizes.block_m)

        def term(n: int, part: int) -> Term:
            if turned:
                start = right.start(16 * n, part * width // 8)
                return Term(4 * n, 0, start, 8 * line, part)
            a = held.start(0, 2 * n), held.start(0, 1)
            return Term(*a, right.start(part * width, 2 * n), right.start(0, 1), part)

        parts = range(2 * sums.storage_size // width)
        terms = [term(n, part) for n in range(left // 2) for part in parts]
        settings: dict[str, Any] = {"sums": self.frame.name_of(sums), "fresh": is_score}
        settings["waits"] = sums in (self.scores[-1], self.sums[-1])
        if right.swizzled:
            settings |= {"a_group": ATOM, "b_group": ATOM, "swizzled": True}
        if turned:
            settings["b_group"] = right.start(0, 8 if right.swizzled else 1)
            settings |= {"a_registers": self.frame.name_of(a[0]), "b_turned": True}
        each = GROUP if unit == "wgmma" else 32
        rows = self.thread.index // each * (each // 2 * line)
        out = Statements.over(self.frame)
        routine = Multiply(unit, self.sizes.precision, [0], width, terms, **settings)
        out.use(routine, ZERO if turned else (a[0], a[1] + rows), b)
        return tuple(out.outside)

    def _tile(self, columns: int) -> tuple[Statements, Index, Index]:
        """For a thread's part of so many columns: each element's column, and its register."""
        eighth = Variable("I4", columns // 8)
        out = Statements.over(self.frame, eighth, _HALF, _LANE)
        column = eighth.index * 8 + _QUAD.index * 2 + _LANE.index
        return out, column, eighth.index * 4 + _HALF.index * 2 + _LANE.index

    def _in_quads(self, *parts: Statements) -> Body:
        """Four lanes share a row."""
        body = tuple(x for part in parts for x in part.outside)
        return enclosed([(SPLIT, self.team), (SPLIT, _QUAD)], body)

    def _across_quad(self, out: Statements, op: str, x: Expr) -> Expr:
        value = out.value(x)
        result = out.register(x.type, value.varies)
        out.across(REDUCE, opcode(op, x.type), result, value, _QUAD)
        return out.named(result, x.type)

    def _weighed(self) -> Body:
        problem, blocks = self.problem, self.blocks
        out, column, number = self._tile(self.sweep.lines)
        held = blocks.top + self.row
        streamed = blocks.left + column
        placed = substitution({blocks.held: held, blocks.streamed: streamed})
        after: list[Statements] = []

        @rewriter
        def with_scores(term: Any) -> Any:
            return self.scores[term.arguments[0]].load(number) if term.op == "score" else term

        inside = below(streamed, problem.kv_len)
        inside &= below(held, problem.q_len) if loads(*self.node.weights) else TRUE
        neutral = -math.inf if problem.exponent else 0
        weights = [masked(inside, with_scores(placed(x)), neutral) for x in self.node.weights]
        if problem.exponent:
            before, total = (state.load(_HALF.index) for state in self.state)
            over = frozenset(out.tile) - {_HALF}
            row = frozenset([_HALF])
            largest = before.max(self._across_quad(out, "max", out.folded("max", weights[0], over)))
            fading = problem.exp(before - largest, problem.exponent)
            weights = [problem.exp(weights[0] - largest, problem.exponent)]
            total = fma(total, fading, out.folded("add", weights[0], over))
            out.put(self.state[1], _HALF.index, total, TRUE, row)
            out.put(self.state[0], _HALF.index, largest, TRUE, row)
            rescale, _, own = self._tile(self.sizes.widths[0])
            faded = self.sums[0].load(own) * rescale.named(out.value(fading), problem.type)
            rescale.put(self.sums[0], own, faded, TRUE, frozenset(rescale.tile))
            after.append(rescale)
        if self.sizes.is_narrow:
            for weight in weights:  # They take the scores' places.
                out.value(weight)
            for scores, weight in zip(self.scores, weights, strict=False):
                out.put(scores, number, weight, TRUE, frozenset(out.tile))
            return self._in_quads(out, *after, self._packed())
        each = CHUNK // problem.type.size
        plane = plane_bytes(self.sizes.block_m) // problem.type.size
        place = column // each * plane + self.row * each + column % each
        for shares, weight in zip(self.shares, weights, strict=True):
            out.put(shares, place, weight, TRUE, frozenset(out.tile))
        return *self._in_quads(out, *after), Statement(BARRIER)

    def _packed(self) -> Statements:
        pair = Variable("I6", self.sweep.lines // 4)
        out = Statements.over(self.frame, pair)
        for scores, shares in zip(self.scores, self.shares, strict=False):
            halves = (scores.load(pair.index * 2 + n) for n in (1, 0))
            word = Expr(f"F2FP.{self.sizes.type.name}", F32, *halves)
            out.put(shares, pair.index, word, TRUE, frozenset([pair]))
        return out

    def _stores(self) -> Iterator[Statements]:
        problem, blocks, node = self.problem, self.blocks, self.node
        held = blocks.top + self.row
        inside = below(held, problem.q_len)
        inverse = None
        if problem.exponent:
            out = Statements.over(self.frame, _HALF, NO_STEP)
            largest, total = (state.load(_HALF.index) for state in self.state)
            total = self._across_quad(out, "add", total)
            once = inside & below(_QUAD.index + blocks.piece, 1)
            for n, value in ((1, largest), (2, total)):
                at = placed_at(node.places[n], [blocks.held], [held])
                out.put(node.results[n], at, value, once, frozenset([_HALF]))
            inverse = out.value(inverse_or_zero(total))
            yield out
        for n, (sums, width) in enumerate(zip(self.sums, problem.widths, strict=True)):
            out, column, number = self._tile(2 * sums.storage_size)
            column += blocks.piece * 2 * sums.storage_size
            factor = out.named(inverse, problem.type) if inverse else problem.scales[n]
            at = placed_at(node.places[n], (blocks.held, coordinate(width)), (held, column))
            value = (sums.load(number) * factor).to(node.results[n].type)
            out.put(node.results[n], at, value, inside & below(column, width), frozenset(out.tile))
            yield out

    def body(self) -> Body:
        problem, sweep, frame, sizes = self.problem, self.sweep, self.frame, self.sizes
        frame.write_to(self.node.results)
        first, second, lefts = self._fills(self.region.held, "held", 1)
        fetch, put, rights = self._fills(self.region.streamed, "stages", sweep.stages)
        lefts += [(shares, ZERO) for shares in self.shares]
        depths = [*map(sizes.chunks, problem.depths)] + [sizes.chunks(sweep.lines)] * len(self.sums)
        sides = lefts, rights, depths, self.region.streamed
        matmuls = list(map(self._multiplied, self.scores + self.sums, *sides))
        matmuls.insert(len(self.scores), self._weighed())
        body = first + second + sum((cleared(frame, sums) for sums in self.sums), ())
        for state, start in zip(self.state, (problem.lowest, None), strict=False):
            body += cleared(frame, state, start)
        main = Statements.over(frame)
        loop = Pipeline(sweep.stages, sweep.unit == "wgmma", resident=sizes.resident(self.target))
        slots = [slot([self.blocks.step], part) for part in (fetch, sum(matmuls, ()), put) if part]
        main.use(loop, *self._steps(), slots=slots)
        body += (*main.outside, *self._in_quads(*self._stores()))
        grid = [(GRID, variable) for variable in self.blocks.grid]
        return enclosed([*grid, (THREAD, self.thread)], body)


def attention_kernel(frame: Frame, region: TiledAttention, target: Target) -> Body:
    return _Writer(frame, region, target).body()
