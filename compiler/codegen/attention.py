"""Writes a kernel of attention, or of its gradients, in the staged loop.

Each warpgroup holds 64 lines. Scores stay in the registers that the first products leave them in.
In 16 bits the weights go from there into the next products, and otherwise through shared memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...grammar.kernels import Kernel, Statement
from ...grammar.kernels.program import BARRIER, GRID, ONCHIP, REDUCE, REGISTERS, SPLIT, THREAD, Body
from ...ptx_kernels.launching import ceil_div, round_up
from ...ptx_kernels.loops import Multiply, Pipeline, Term
from ...ptx_kernels.loops.staged import ATOM, CHUNK, LINE, plane_bytes
from ..fusion.work import Target, loads
from ..graph.expressions import TRUE, Expr, as_index, below, constant, fma, masked
from ..graph.indices import ZERO, Index, Variable
from ..graph.nodes import Graph, Node
from ..graph.operators.attention import Attention, coordinate, inverse_or_zero, lowest
from ..graph.operators.masks import BAND
from ..graph.operators.matmul import PRECISIONS, precision_on
from ..graph.terms import rewriter, substitution
from ..graph.types import F32, Type
from ..scheduling.tilings import GROUP, ROWS
from .frames import Frame, enclosed
from .opcodes import opcode
from .staged_matmul import cleared
from .staging import Operand, filled, slot, zero_unless
from .statements import NO_STEP, Statements

_HALF, _LANE = Variable("I5", 2), Variable("I6", 2)
_QUAD = Variable("I3", 4)
_CACHED_BYTES = 24 << 20  # half of an H100's L2 cache


class Sweep(NamedTuple):
    """The choices for one kernel of attention."""

    unit: str  # fma, mma or wgmma
    groups: int  # warpgroups
    lines: int  # that are streamed in a step
    stages: int
    width: int  # at most, of a block's sums. Each piece of wider ones computes the scores again.

    def describe(self, problem: Attention) -> str:
        tiles = f"attention by {self.unit}, tiles of {self.groups * ROWS} x {self.lines}"
        return f"{tiles}, {self.stages} stages" + f", {problem.parts} parts" * (problem.parts > 1)


@dataclass(frozen=True)
class _Sizes:
    problem: Attention
    sweep: Sweep

    @functools.cached_property
    def precision(self) -> str:
        return precision_on(self.sweep.unit, self.problem.precision)

    @functools.cached_property
    def type(self) -> Type:
        return PRECISIONS[self.precision]

    @property
    def is_narrow(self) -> bool:
        return self.type.bits == 16

    @property
    def held(self) -> int:
        return self.sweep.groups * ROWS

    @functools.cached_property
    def pieces(self) -> int:
        return ceil_div(max(self.problem.widths), self.sweep.width)

    @functools.cached_property
    def widths(self) -> list[int]:
        return [round_up(ceil_div(x, self.pieces), 16) for x in self.problem.widths]

    @functools.cached_property
    def swizzled(self) -> bool:
        return self.is_narrow and min(*self.problem.depths, *self.widths) > 32

    def chunks(self, elements: int) -> int:
        """That the products read."""
        return round_up(ceil_div(elements * self.type.size, CHUNK), 2)

    def room(self, elements: int) -> int:
        """In chunks."""
        return round_up(self.chunks(elements), 8 if self.swizzled else 2)

    @property
    def shared_bytes(self) -> int:
        """At most."""
        problem, lines = self.problem, self.sweep.lines
        depth, width = sum(map(self.room, problem.depths)), sum(self.widths)
        held, stage = depth * plane_bytes(self.held), depth * plane_bytes(lines)
        if not self.is_narrow:
            held += len(problem.widths) * self.chunks(lines) * plane_bytes(self.held)
            stage += self.chunks(lines) * CHUNK * (width + len(problem.widths))
        elif problem.exponent or self.pieces > 1:
            stage += sum(map(self.room, self.widths)) * plane_bytes(lines)
        return held + self.sweep.stages * stage

    @functools.cached_property
    def registers(self) -> int:
        sums = sum(self.widths) + self.sweep.lines * len(self.problem.depths)
        others = {"wgmma": 32, "mma": 64 if self.is_narrow else 110, "fma": 64}[self.sweep.unit]
        return sums // 2 * self.problem.type.size // 4 + others + 16 * (not self.problem.exponent)

    def resident(self, target: Target) -> int:
        by_registers = 65536 // (self.sweep.groups * GROUP * round_up(self.registers, 8))
        fitting = min(by_registers, target.shared_bytes // (self.shared_bytes + 1024))
        return fitting * (self.registers < 256)


def _units(problem: Attention, target: Target) -> list[str]:
    """Gradients need the very scores of the forward pass, and fma rounds them otherwise."""
    if target.arch < 80:
        return ["fma"]
    if PRECISIONS[problem.precision].bits == 16:
        return ["wgmma"] * (target.arch == 90) + ["mma"]
    return ["mma" if target.is_gpu else "fma"]


class SweepCost(NamedTuple):
    cycles: float  # of one multiprocessor
    blocks: int
    resident: int
    steps: float
    registers: int
    pieces: int


@functools.lru_cache(maxsize=256)
def _fitting(problem: Attention, target: Target, *units: str) -> list[tuple[_Sizes, int]]:
    """Each comes with its resident blocks. Neither depends on the numbers of lines."""
    widths = [x for x in (256, 128, 64, 32) if x == 32 or x < 2 * max(problem.widths)]
    choices = units, (1, 2, 3, 4), (16, 32, 64, 128), (2, 3), widths
    found = (_Sizes(problem, Sweep(*x)) for x in itertools.product(*choices))
    return [(x, resident) for x in found if (resident := x.resident(target))]


def sweeps(problem: Attention, target: Target) -> dict[Sweep, SweepCost]:
    """All that fit on the card, the likeliest to be fast first."""
    units, found = _units(problem, target), dict[Sweep, SweepCost]()
    plain = Attention(1, 1, 1, 1, *problem[4:7], exponent=bool(problem.exponent))
    for sizes, resident in _fitting(plain, target, *units):
        sweep, held = sizes.sweep, sizes.held
        blocks = (
            problem.batch
            * problem.heads
            * problem.parts
            * ceil_div(problem.held, held)
            * sizes.pieces
        )
        waves = ceil_div(blocks, target.multiprocessors)
        # Cycles of a step on an H100: the products, and what only other blocks can hide.
        step = held * sweep.lines * (sum(problem.depths) + sum(sizes.widths)) / 2048
        step += (3.3 * sweep.groups * sweep.lines + 700) / min(resident, waves)
        steps = ceil_div(problem.streamed, problem.parts * sweep.lines) + 1
        steps += held / sweep.lines * problem.skips_last
        about = blocks, resident, steps, sizes.registers, sizes.pieces
        found[sweep] = SweepCost(waves * steps * step, *about)
    return dict(sorted(found.items(), key=lambda x: (units.index(x[0].unit), x[1].cycles)))


def _grid(sizes: _Sizes) -> list[int]:
    """Images, heads, parts, blocks, images and heads again, and pieces.

    Where blocks differ in length, the longest must start first. That order spans as many heads as
    the cache can hold the streamed lines of.
    """
    problem = sizes.problem
    each = problem.streamed * (sum(problem.depths) + sum(problem.widths) * bool(problem.exponent))
    room = _CACHED_BYTES // (each * sizes.type.size) * (problem.skips_first or problem.skips_last)

    def share(count: int, most: int) -> int:
        return max(x for x in range(1, max(min(count, most), 1) + 1) if not count % x)

    heads, batch = share(problem.heads, room), share(problem.batch, room // problem.heads)
    outer = (
        problem.batch // batch,
        problem.heads // heads,
        problem.parts,
        ceil_div(problem.held, sizes.held),
    )
    return [*outer, batch, heads, sizes.pieces]


class _Writer:
    def __init__(self, node: Node, sweep: Sweep) -> None:
        self.problem: Attention = node.detail
        problem, self.sweep, self.frame = self.problem, sweep, Frame()
        self.sizes = sizes = _Sizes(problem, sweep)
        counts = _grid(sizes)
        self.grid = [Variable(f"I{10 + n}", x) for n, x in enumerate(counts)]
        batch, heads, part, block, sample, head, self.piece = (x.index for x in self.grid)
        sample, head = batch * counts[4] + sample, heads * counts[5] + head
        self.top = (counts[3] - 1 - block if problem.skips_last else block) * sizes.held
        self.step = Variable("I8", ceil_div(problem.streamed, problem.parts * sweep.lines))
        self.thread, self.team = (
            Variable("I9", sweep.groups * GROUP),
            Variable("I2", sizes.held // 2),
        )
        self.held, self.streamed = problem.variables[2:4]
        self.left = (part * self.step.size + self.step.index) * sweep.lines
        own = zip(problem.variables, (sample, head, None, None, part), strict=True)
        body = substitution({x: y for x, y in own if y is not None})(node.body)
        self.pairs, self.weights, self.summed, self.stretch, self.places = body.arguments
        self.row = self.team.index // 8 * 16 + _HALF.index * 8 + self.team.index % 8
        self._end = 0

        def registers(name: str, sizes: Sequence[int]) -> list[Node]:
            own = zip(("first", "second"), sizes, strict=False)
            return [self.frame.declare(x + name, problem.type, y, REGISTERS) for x, y in own]

        self.scores = registers("score", [sweep.lines // 2] * len(self.pairs))
        self.sums = registers("sum", [x // 2 for x in sizes.widths])
        self.state = registers(
            "state", [2, 2] * bool(problem.exponent)
        )  # the largest, and the total
        if sizes.is_narrow:
            self.shares = registers("share", [sweep.lines // 4] * len(self.weights))
        else:
            size = sizes.chunks(sweep.lines) * plane_bytes(sizes.held)
            self.shares = [self._on_chip(f"shares{n}", size) for n in range(len(self.weights))]

    def _on_chip(self, name: str, size: int) -> Node:
        type, self._end = self.sizes.type, self._end + size
        return self.frame.declare(name, type, size // type.size, ONCHIP, self._end - size)

    def _steps(self) -> list[Index]:
        """Where this block's steps end, and where they start if some are left out."""
        count, lines = self.step.size, self.sweep.lines
        if not self.stretch:
            return [ZERO + count]

        def in_steps(edge: Expr, within: int, neutral: int, op: Any) -> Expr:
            tops = (self.top + n for n in range(0, self.sizes.held, BAND))
            found = (
                masked(
                    below(x, self.problem.held),
                    substitution({self.held: x + within})(edge),
                    neutral,
                )
                for x in tops
            )
            line = functools.reduce(op, found) + (lines - 1) * bool(within)
            return (line >> lines.bit_length() - 1).min(count)

        first = in_steps(self.stretch[0], 0, count * lines, Expr.min)
        end = in_steps(self.stretch[1], BAND - 1, 0, Expr.max)
        return [as_index(x, count + 1) for x in (end, first)]

    def _operand(self, value: Expr, size: int, is_held: bool, width: int = 0) -> Operand:
        """With a `width`, it is this block's piece of a summed operand."""
        sizes, (own, start) = (
            self.sizes,
            (self.held, self.top) if is_held else (self.streamed, self.left),
        )

        def element(line: Index, k: Index) -> Expr:
            line, k = start + line, self.piece * width + k
            placed = substitution({own: line, coordinate(size): k})(value).to(sizes.type)
            return zero_unless(below(line, own.size) & below(k, size), placed)

        lines = sizes.held if is_held else self.sweep.lines
        if width and not sizes.is_narrow:
            return Operand(lambda k, line: element(line, k), width, sizes.chunks(lines), sizes.type)
        return Operand(element, lines, sizes.room(width or size), sizes.type, sizes.swizzled)

    def _fills(
        self, graph: Graph, operands: Sequence[Operand], name: str, stages: int, copies: bool
    ) -> tuple[Body, Body, list[tuple[Node, Index]]]:
        """Also gives each operand's address. Equal operands come only once."""
        keys = [(x.probe[0], x.lines, x.chunks) for x in operands]
        distinct = dict(zip(keys, operands, strict=True))
        starts = [0, *itertools.accumulate(x.size for x in distinct.values())]
        array, stage = (
            self._on_chip(name, stages * starts[-1]),
            self.step.index % stages * starts[-1],
        )
        places, fetch, put = dict(zip(distinct, starts, strict=False)), (), ()
        is_read_often = name == "stages" and self.grid[3].size * self.grid[-1].size >= 4
        for key, operand in distinct.items():
            if is_read_often and not operand.is_plain:
                operand = operand.stored(graph)
            own = filled(self.frame, operand, array, stage + places[key], self.thread, copies)
            fetch, put = fetch + own[0], put + own[1]
        return fetch, put, [(array, stage + places[x]) for x in keys]

    def _multiplied(
        self, sums: Node, a: tuple[Node, Index], b: tuple[Node, Index], left: int, right: Operand
    ) -> Body:
        """A has `left` chunks. The sums are scores, or else A is the weights."""
        unit, is_score = self.sweep.unit, sums in self.scores
        turned = self.sizes.is_narrow and not is_score
        width = 2 * sums.storage_size
        width = width if unit == "wgmma" else math.gcd(width, 64 if self.sizes.is_narrow else 32)
        line, more = LINE if right.swizzled else CHUNK, dict[str, Any]()
        held = right._replace(lines=self.sizes.held)

        def term(n: int, part: int) -> Term:
            if turned:
                start = right.start(16 * n, part * width // 8)
                return Term(4 * n, 0, start, 8 * line, part)
            a = held.start(0, 2 * n), held.start(0, 1)
            return Term(*a, right.start(part * width, 2 * n), right.start(0, 1), part)

        terms = [
            term(n, x) for n in range(left // 2) for x in range(2 * sums.storage_size // width)
        ]
        more |= {"a_group": ATOM, "b_group": ATOM, "swizzled": True} if right.swizzled else {}
        if turned:
            group = right.start(0, 8 if right.swizzled else 1)
            more |= {"a_registers": self.frame.name_of(a[0]), "b_group": group, "b_turned": True}
        settings: dict[str, Any] = more | {"sums": self.frame.name_of(sums), "fresh": is_score}
        settings["waits"] = sums in (self.scores[-1], self.sums[-1])
        each = GROUP if unit == "wgmma" else 32
        rows = self.thread.index // each * (each // 2 * line)
        out = Statements(self.frame, NO_STEP, (NO_STEP,), ())
        routine = Multiply(unit, self.sizes.precision, [0], width, terms, **settings)
        out.use(routine, ZERO if turned else (a[0], a[1] + rows), b)
        return tuple(out.outside)

    def _tile(self, columns: int) -> tuple[Statements, Index, Index]:
        """For a thread's part of so many columns: each element's column, and its register."""
        eighth = Variable("I4", columns // 8)
        out = Statements(self.frame, NO_STEP, (eighth, _HALF, _LANE), ())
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
        problem, (out, column, number) = self.problem, self._tile(self.sweep.lines)
        held, streamed = self.top + self.row, self.left + column
        placed, after = substitution({self.held: held, self.streamed: streamed}), list[Statements]()

        def with_scores(term: Any) -> Any:
            is_score = getattr(term, "op", "") == "score"
            return _element(self.scores[term.arguments[0]], number) if is_score else term

        inside = below(streamed, problem.streamed)
        inside &= below(held, problem.held) if loads(*self.weights) else TRUE
        neutral = -math.inf if problem.exponent else 0
        weights = [masked(inside, rewriter(with_scores)(placed(x)), neutral) for x in self.weights]
        if problem.exponent:
            before, total = (_element(x, _HALF.index) for x in self.state)
            over, row = frozenset(out.tile) - {_HALF}, frozenset([_HALF])
            largest = before.max(self._across_quad(out, "max", out.folded("max", weights[0], over)))
            fading = problem.exp(before - largest, problem.exponent)
            weights = [problem.exp(weights[0] - largest, problem.exponent)]
            total = fma(total, fading, out.folded("add", weights[0], over))
            out.put(self.state[1], _HALF.index, total, TRUE, row)
            out.put(self.state[0], _HALF.index, largest, TRUE, row)
            rescale, _, own = self._tile(self.sizes.widths[0])
            faded = _element(self.sums[0], own) * rescale.named(out.value(fading), problem.type)
            rescale.put(self.sums[0], own, faded, TRUE, frozenset(rescale.tile))
            after.append(rescale)
        if self.sizes.is_narrow:
            for weight in weights:  # They take the scores' places.
                out.value(weight)
            for scores, weight in zip(self.scores, weights, strict=False):
                out.put(scores, number, weight, TRUE, frozenset(out.tile))
            return self._in_quads(out, *after, self._packed())
        each, plane = CHUNK // problem.type.size, plane_bytes(self.sizes.held) // problem.type.size
        place = column // each * plane + self.row * each + column % each
        for shares, weight in zip(self.shares, weights, strict=True):
            out.put(shares, place, weight, TRUE, frozenset(out.tile))
        return *self._in_quads(out, *after), Statement(BARRIER)

    def _packed(self) -> Statements:
        pair = Variable("I6", self.sweep.lines // 4)
        out = Statements(self.frame, NO_STEP, (pair,), ())
        for scores, shares in zip(self.scores, self.shares, strict=False):
            halves = (_element(scores, pair.index * 2 + n) for n in (1, 0))
            word = Expr(f"F2FP.{self.sizes.type.name}", F32, *halves)
            out.put(shares, pair.index, word, TRUE, frozenset([pair]))
        return out

    def _stores(self, results: Sequence[Node]) -> Iterator[Statements]:
        problem, held = self.problem, self.top + self.row
        inside, inverse = below(held, problem.held), None
        if problem.exponent:
            out = Statements(self.frame, NO_STEP, (_HALF, NO_STEP), ())
            largest, total = (_element(x, _HALF.index) for x in self.state)
            total = self._across_quad(out, "add", total)
            once = inside & below(_QUAD.index + self.piece, 1)
            for node, place, value in zip(
                results[1:], self.places[1:], (largest, total), strict=True
            ):
                at = substitution({self.held: held})(place)
                out.put(node, at, value, once, frozenset([_HALF]))
            inverse = out.value(inverse_or_zero(total))
            yield out
        for n, sums in enumerate(self.sums):
            out, column, number = self._tile(2 * sums.storage_size)
            column += self.piece * 2 * sums.storage_size
            factor = out.named(inverse, problem.type) if inverse else problem.scales[n]
            at = substitution({self.held: held, coordinate(problem.widths[n]): column})(
                self.places[n]
            )
            value = (_element(sums, number) * factor).to(results[n].type)
            out.put(
                results[n],
                at,
                value,
                inside & below(column, problem.widths[n]),
                frozenset(out.tile),
            )
            yield out

    def kernel(self, graph: Graph, results: Sequence[Node], target: Target) -> Any:
        problem, sweep, frame, sizes = self.problem, self.sweep, self.frame, self.sizes
        frame.write_to(results)
        fills: Callable[..., Any] = functools.partial(self._fills, graph, copies=target.arch >= 80)
        pairs = list(zip(self.pairs, problem.depths, strict=True))
        held = [self._operand(x[0], depth, True) for x, depth in pairs]
        others = [self._operand(x[1], depth, False) for x, depth in pairs]
        summed = zip(self.summed, problem.widths, sizes.widths, strict=True)
        others += [self._operand(x, size, False, width) for x, size, width in summed]
        first, second, lefts = fills(held, "held", 1)
        fetch, put, rights = fills(others, "stages", sweep.stages)
        lefts += [(x, ZERO) for x in self.shares]
        depths = [*map(sizes.chunks, problem.depths)] + [sizes.chunks(sweep.lines)] * len(self.sums)
        products = list(
            map(self._multiplied, self.scores + self.sums, lefts, rights, depths, others)
        )
        step = sum([*products[: len(held)], self._weighed(), *products[len(held) :]], ())
        body = first + second + sum((cleared(frame, x) for x in self.sums), ())
        for state, start in zip(
            self.state, (lowest(problem.type), constant(0, problem.type)), strict=False
        ):
            body += cleared(frame, state, start)
        main = Statements(frame, NO_STEP, (NO_STEP,), ())
        loop = Pipeline(sweep.stages, sweep.unit == "wgmma", resident=sizes.resident(target))
        main.use(
            loop, *self._steps(), slots=[slot([self.step], x) for x in (fetch, step, put) if x]
        )
        body += (*main.outside, *self._in_quads(*self._stores(results)))
        return frame.kernel(
            enclosed([*((GRID, x) for x in self.grid), (THREAD, self.thread)], body)
        )


def _element(registers: Node, number: Index) -> Expr:
    return Expr("load", registers.type, registers, number)


def attention_kernel(
    graph: Graph, node: Node, results: Sequence[Node], sweep: Sweep, target: Target
) -> tuple[Kernel, list[Node]]:
    """It may add maps to the graph, which lay operands out for it."""
    return _Writer(node, sweep).kernel(graph, results, target)
