"""Writes a kernel of attention, or of its gradients, in the staged loop.

In 16 bits the weights go from their registers into the next matmuls, and otherwise through shared
memory.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ....grammar.kernels import Loop, Statement
from ....grammar.kernels.program import BARRIER, GRID, ONCHIP, THREAD, Body
from ....ptx_kernels.loops import Multiply, Pipeline, Term
from ....ptx_kernels.loops.staged import ATOM, CHUNK, LINE, plane_bytes
from ...graph.buffers import Buffer
from ...graph.indices import ZERO, Variable
from ...scheduling.attention import StagedAttention
from ...scheduling.tiling.operands import Operand
from ...scheduling.tiling.tilings import GROUP
from ...target import Target
from ..frames import Frame, enclosed
from ..rings import Address, run_once
from ..staging import filled, slot
from ..statements import Statements
from .steps import Steps


class StagedAttentionWriter:
    def __init__(self, frame: Frame, region: StagedAttention, target: Target) -> None:
        self.frame, self.region, self.target = frame, region, target
        self.blocks, self.sizes = region.blocks, region.sizes
        self.problem, self.sweep = self.sizes.problem, self.sizes.sweep
        self.thread = Variable("I9", self.sweep.groups * GROUP)
        group = self.thread.index // GROUP
        self.steps = Steps(frame, self.blocks, self.sizes.widths, group, self.thread.size)
        self._end = 0
        lines, weights = self.sweep.lines, len(self.problem.widths)
        if self.sizes.is_narrow:
            self.shares = self.steps.registers("share", [lines // 4] * weights)
        else:
            size = self.sizes.chunks(lines) * plane_bytes(self.sizes.block_m)
            self.shares = [self._on_chip(f"shares{n}", size) for n in range(weights)]

    def _on_chip(self, name: str, size: int) -> Buffer:
        type = self.sizes.type
        self._end += size
        return self.frame.declare(name, type, size // type.size, ONCHIP, self._end - size)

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
        unit, is_score = self.sweep.unit, sums in self.steps.scores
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
        settings["waits"] = sums in (self.steps.scores[-1], self.steps.sums[-1])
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

    def _handed_on(self) -> Body:
        """Puts the weights where the next matmuls take them from."""
        steps, type = self.steps, self.problem.type
        if self.sizes.is_narrow:
            return steps.packed_weights(self.shares)
        out, number, row, column, *_ = steps.tile(self.sweep.lines)
        each = CHUNK // type.size
        plane = plane_bytes(self.sizes.block_m) // type.size
        place = column // each * plane + row * each + column % each
        for shares, weights in zip(self.shares, steps.weights, strict=True):
            out.put(shares, place, weights.load(number))
        return *steps.in_quads(out), Statement(BARRIER)

    def _slot(self, body: Body) -> Loop:
        out = Statements.over(self.frame)
        run_once(out, self.blocks.listed, lambda inner: inner.extend(body))
        return slot([self.blocks.step], tuple(out.outside))

    def body(self) -> Body:
        problem, sweep, sizes, steps = self.problem, self.sweep, self.sizes, self.steps
        self.frame.write_to(self.region.outputs)
        first, second, lefts = self._fills(self.region.held, "held", 1)
        fetch, put, rights = self._fills(self.region.streamed, "stages", sweep.stages)
        lefts += [(shares, ZERO) for shares in self.shares]
        depths = [*map(sizes.chunks, problem.depths)] + [sizes.chunks(sweep.lines)] * len(
            steps.sums
        )
        sides = lefts, rights, depths, self.region.streamed
        matmuls = list(map(self._multiplied, steps.scores + steps.sums, *sides))
        matmuls.insert(
            len(steps.scores), steps.weighed((), {}) + steps.rescaled() + self._handed_on()
        )
        main = Statements.over(self.frame)
        loop = Pipeline(sweep.stages, sweep.unit == "wgmma", resident=sizes.resident(self.target))
        slots = [self._slot(part) for part in (fetch, sum(matmuls, ()), put) if part]
        first_step, end = self.blocks.steps()
        main.use(loop, end, first_step, slots=slots)
        body = first + second + steps.started() + tuple(main.outside) + steps.scaled()
        body += sum(map(steps.stored, range(len(steps.sums))), steps.statistics_stored())
        grid = [(GRID, variable) for variable in self.blocks.grid]
        return enclosed([*grid, (THREAD, self.thread)], body)
