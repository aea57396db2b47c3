"""Writes the kernel for some work and a schedule, in one pass."""

import dataclasses
from collections import defaultdict

from ...grammar.kernels import Affine, Place
from ...grammar.kernels.program import (
    ATOMIC,
    CLUSTER,
    GRID,
    LETTERS,
    REDUCE,
    RELAXED_STORE,
    SCAN,
    SPLIT,
    THREAD,
    Body,
)
from ..fusion.regions import Export
from ..fusion.work import Access, Store, Work, depth
from ..graph.buffers import Buffer
from ..graph.centred import KINDS
from ..graph.expressions import FALSE, TRUE, Expr, below, identity, where, within
from ..graph.indices import ZERO, Index, Variable, number_of, opaque
from ..graph.nodes import Scatter
from ..graph.padding import Padding
from ..graph.terms import Term, substitution, walk
from ..scheduling.bands import private_stores
from ..scheduling.loops import Schedule
from ..scheduling.vectors import aligned, holds_vectors, in_whole_vectors, row_start, shared_vectors
from .frames import Frame, enclosed
from .opcodes import opcode
from .private_copies import PrivateCopies
from .skipping import exit_if, exit_if_idle, is_runtime_bound
from .statements import NO_STEP, Statements, Value, Varying


def _columns_vary(frame: Frame, work: Work) -> bool:
    """Whether other buckets may have more. An array that lacks digits does not tell."""
    conditions, is_told = list(work.roots), False
    for buffer, offset in work.accesses:
        if work.column in offset.variables:
            digits = frame.digits_of(buffer)
            conditions += [Padding([digits]).holds([offset])] if digits else []
            is_told |= bool(digits) or buffer.is_in_an_input
    bounds = (term for term in walk(*conditions) if is_runtime_bound(term))
    return not is_told or any(work.column in bound.variables for bound in bounds)


class _Builder(Statements):
    def __init__(
        self, frame: Frame, work: Work, schedule: Schedule, block: str = "I0", resizes: bool = False
    ) -> None:
        """If it `resizes`, the kernel has the same form for other counts of rows and columns."""
        along, rows, columns = schedule.along_columns, work.row.size, work.column.size
        self.rank = Variable("I1", schedule.cluster)
        self.row_thread = Variable("I2" if along else "I3", schedule.row_threads)
        self.thread = Variable("I3" if along else "I2", schedule.column_threads)
        step = Variable("I4", schedule.steps(work))
        self.unroll, self.lane = Variable("I5", schedule.unroll), Variable("I6", schedule.width)
        down = [self.row_thread] if along else [self.row_thread, self.lane]
        across = [self.thread, self.lane] if along else [self.thread]
        (down if columns == 1 else across).insert(0, self.unroll)
        at_once = number_of(*down).high + 1
        band = work.band or at_once
        self.block = Variable(block, -(-rows // band))
        self.round = Variable("I8", -(-band // at_once))
        in_band = number_of(self.round, *down)
        row = self.block.index * band + in_band
        column = number_of(step, self.rank, *across)
        width = schedule.width if along else 1
        if resizes and band > 1 and rows > 1:
            row = opaque(row, row.high + 1, 1 if along else schedule.width)
        if resizes and columns > 1 and _columns_vary(frame, work):
            column = opaque(column, column.high + 1, width)
        self.start = substitution({work.row: row})(row_start(work, width))
        coordinates = column.variables
        column -= self.start % width
        self.in_rows = below(row, rows) & below(in_band, band)
        # A thread with one row and no collectives leaves at once, and so needs no masks for it.
        is_alone = resizes and not work.collectives and not work.band and self.in_rows is not TRUE
        self.is_outside = FALSE
        if is_alone and self.in_rows.variables.isdisjoint((self.unroll, self.lane)):
            self.is_outside, self.in_rows = ~self.in_rows, TRUE
        self.in_columns = within(column, columns)
        coordinates &= self.in_columns.variables
        guards = (self.in_rows, self.in_rows.variables), (self.in_columns, coordinates)
        super().__init__(frame, step, (self.unroll, self.lane), guards)
        self.is_ragged = along and self.lane in self.in_columns.variables
        first = column - self.lane.index
        self.partly_inside = self.in_rows & below(first, columns)
        self.wholly_inside = within(first, columns - width + 1)
        self.placed = substitution({work.row: row, work.column: column})
        self.placed_in_band = substitution({work.row: self.block.index * band, work.column: column})
        self.of_rows = frozenset(self.tile) & row.variables
        self.of_columns = frozenset([step, *self.tile]) & column.variables
        self._is_scalar = rows * columns == 1
        is_single = not self.tile and step.size == 1
        placed = (Access(buffer, self.placed(at)) for buffer, at in work.accesses if is_single)
        self._neighbours: dict[tuple[Buffer, Index], int] = {**shared_vectors(placed)}

    def threads(self, kind: str) -> list[tuple[str, Variable]]:
        both = sorted((self.row_thread, self.thread), key=lambda x: x.name)
        return [(kind, x) for x in both if x.size > 1]

    def evaluate(self, expr: Expr, mask: Expr) -> Value:
        return self._scanned(*expr.arguments) if expr.op == "scan" else super().evaluate(expr, mask)

    def guarded(self, mask: Expr, *terms: Term) -> Expr:
        """In scalar work an idle thread has loaded zeros, which an index's check must not see."""
        return mask & self.in_rows if self._is_scalar else super().guarded(mask, *terms)

    def _as_vector(self, buffer: Buffer, offset: Index, mask: Expr) -> Index | None:
        """Of an access that a row's ragged ends would otherwise cut into single elements."""
        if not self.is_ragged or mask is not TRUE or offset.is_from_data:
            return None
        fits = holds_vectors(buffer, self.lane.size)
        return aligned(offset, self.lane, self.start) if fits else None

    def load(self, buffer: Buffer, offset: Index, mask: Expr) -> Value:
        if self._is_scalar:
            mask &= self.in_rows  # An idle thread would race with a store in place.
        if vector := self._as_vector(buffer, offset, mask):
            return self._in_ragged_row(buffer, vector)
        if (width := self._neighbours.get((buffer, offset), 1)) > 1:
            return self._one_of_vector(buffer, offset, mask, width)
        return super().load(buffer, offset, mask)

    def _in_ragged_row(self, buffer: Buffer, offset: Index) -> Value:
        """If the array ends within a vector, a row's ends are loaded element by element."""

        def loaded(mask: Expr) -> Value:
            real, wanted = self.located(buffer, offset, mask)
            return self.loaded(buffer, self.element(buffer, real, TRUE), wanted)

        if in_whole_vectors(buffer, self.lane.size):
            return loaded(self.partly_inside)
        is_whole = self.wholly_inside
        masks = self.in_rows & is_whole, self.in_rows & self.in_columns & ~is_whole
        return self.value(where(is_whole, *(self.named(loaded(x), buffer.type) for x in masks)))

    def _one_of_vector(self, buffer: Buffer, offset: Index, mask: Expr, width: int) -> Value:
        lane = Variable("I7", width)
        own = offset.constant % width
        whole = Expr("load", buffer.type, buffer, offset - own + lane.index)
        if (whole, mask) not in self.known:
            inner = Statements(self.frame, NO_STEP, (lane,), self._guards)
            inner.known, inner.outside = self.known, self.outside
            self.known[whole, mask] = inner.load(buffer, whole.arguments[1], mask)
            self._open = None
        register = self.known[whole, mask].operand
        assert isinstance(register, Place)
        return Value(Place(register.name, (Affine((), own),)))

    def _in_one_step(self, op: str, operand: Expr) -> tuple[Expr, Expr, Varying]:
        """A mask, the terms under it, and the tile's indices along which the mask varies."""
        over = self.of_columns - {self.step}
        neutral = identity(op, operand.type)
        is_masked = operand.op == "where" and operand.arguments[::2] == (self.in_columns, neutral)
        if not is_masked or self.is_ragged:
            return TRUE, operand, over
        terms = operand.arguments[1]
        if alike := over - self.in_columns.variables:
            terms = self.folded(op, terms, alike, self.of_columns & {self.step})
        return self.in_columns, terms, over - alike

    def _local(self, op: str, operand: Expr) -> Expr:
        """The reduction of a thread's elements in one step. Whole vectors are masked at once."""
        mask, terms, over = self._in_one_step(op, operand)
        terms = where(mask, terms, identity(op, operand.type))
        return self.folded(op, terms, over, self.of_columns & {self.step})

    def accumulate(self, reduction: Expr) -> Expr:
        """A thread's share. Each step is summed by itself first, which loses less to rounding."""
        op, operand = reduction.arguments
        if operand.op == "centred" and self.depth(operand) == self.depth(reduction):
            return self._streamed(*operand.arguments)
        masked = where(self.in_columns, operand, identity(op, operand.type))
        if self.step.size == 1:
            return self._local(op, masked)
        mask, part, over = self._in_one_step(op, masked)
        if over:
            mask, part = TRUE, self._local(op, masked)
        value = self.value(part)
        total = self.started(op, operand, value.varies & self.of_rows)
        name, when = opcode(op, operand.type), self.condition(mask)
        adding = self.statement(name, total, total, value, when=when)
        self.add(value.varies | {self.step}, adding, alone=True)
        return self.named(total, operand.type)

    def _streamed(self, name: str, centre: Expr, *values: Expr) -> Expr:
        kind, each = KINDS[name], self.of_rows | {self.step}
        start = kind.start(*values)
        state = [self.in_register(self.value(x), x.type, self.of_rows) for x in start]

        def seen(varies: frozenset[Variable]) -> list[Expr]:
            pairs = zip(state, start, strict=True)
            return [self.named(Value(x.operand, varies), like.type) for x, like in pairs]

        after = kind.step(seen(each), self.in_columns, self._local, *values)
        pairs = list(zip(state, after, map(self.value, after), strict=True))
        moves = (self.statement(opcode("mov", like.type), x, new) for x, like, new in pairs)
        self.add(each, *moves, alone=True)
        return kind.share(seen(self.of_rows), centre)

    def depth(self, *roots: Term) -> int:
        return depth(*roots, streaming=self.step.size > 1)

    def finish(self, reduction: Expr, share: Expr) -> None:
        total = self.value(share)
        for coordinate in (self.thread, self.rank):
            total = self.reduced(reduction.arguments[0], reduction.type, total, coordinate)
        self.known[reduction, TRUE] = total

    def add_to_band(self, total: Value, store: Store) -> None:
        op, value = store.node.op, store.value
        if op == "add" and value.op == "mul" and value.type.is_float and self.in_rows is TRUE:
            name, sources = "fma", (*map(self.value, value.arguments), total)
        else:
            name = op
            sources = total, self.value(where(self.in_rows, value, identity(op, value.type)))
        self.add(
            self.of_columns, self.statement(opcode(name, value.type), total, *sources), alone=True
        )

    def store_band(self, total: Value, store: Store) -> None:
        type = store.value.type
        total = self.reduced(store.node.op, type, total, self.row_thread)
        mask = self.in_columns & below(self.row_thread.index, 1)
        offset = self.placed_in_band(store.offset)
        self.put(store.buffer, offset, self.named(total, type), mask, self.of_columns)

    def take_body(self) -> Body:
        """All that is written so far. What it has computed is forgotten."""
        body, self.outside, self.known, self._open = tuple(self.outside), [], {}, None
        return body

    def _scanned(self, op: str, operand: Expr) -> Value:
        value = self.value(operand)
        type = operand.type
        name = opcode(op, operand.type)
        everything = self.of_rows | self.of_columns
        move = opcode("mov", type)
        carried = self.started(op, operand, self.of_rows)

        def running(total: Value, value: Value, varies: frozenset[Variable], after: bool) -> Value:
            seen = self.register(type, varies)
            steps = self.statement(move, seen, total), self.statement(name, total, total, value)
            self.add(varies, *steps[:: -1 if after else 1], alone=True)
            return seen

        if self.thread.size == 1:
            return running(carried, value, everything, after=True)
        vectors = everything - {self.lane}
        own = self.started(op, operand, vectors)
        whole = self.register(type, vectors)
        running_total = running(own, value, everything, after=True)
        starts = carried
        if vectors:
            self.across(REDUCE, name, whole, own, self.thread)
            starts = running(carried, whole, vectors, after=False)
        self.across(SCAN, name, starts, own, self.thread)
        return self.compute(name, type, starts, running_total)

    def store(self, stores: list[Store]) -> None:
        """All is loaded first, since a store may overwrite an input."""
        ready = []
        for node, offset, value, guard, in_every_column, _ in stores:
            is_first = below(self.rank.index + self.thread.index, 1)
            inside = self.in_rows & (self.in_columns if in_every_column else is_first)
            buffer = node.output
            source = self.stored(value, buffer, TRUE if isinstance(node, Export) else guard)
            name = f"ST{LETTERS[self.frame.space_of(buffer)]}"
            if isinstance(node, Scatter) and node.op:
                name = f"{ATOMIC}.{opcode(node.op, buffer.type)}"
            elif isinstance(node, Scatter) and name == "STG":  # Its indices may repeat.
                name = RELAXED_STORE
            varies = self.of_rows | self.of_columns if in_every_column else self.of_rows
            ways = [(offset, inside & guard)]
            if in_every_column and (vector := self._as_vector(buffer, offset, guard)):
                whole = self.wholly_inside
                ways = [(vector, self.in_rows & whole), (vector, inside & ~whole)]
            for place, mask in (self.located(buffer, *way) for way in ways):
                element = self.element(buffer, place, guard)
                when = self.condition(mask)
                ready.append((varies, self.statement(name, element, source, when=when)))
        for varies, statement in ready:
            self.add(varies, statement)


def _write(builder: _Builder, work: Work, totals: dict[Store, Value]) -> None:
    """The rows that a block takes at once. `totals` are the registers of its stores for a band."""
    stores = [store.changed(builder.placed) for store in work.stores if not store.is_for_band]
    placed = (builder.placed(term) for term in work.collectives if term.op == "reduce")
    reductions = {term: builder.depth(term) for term in placed}
    by_pass = defaultdict[int, list[Store]](list)
    for store in stores:
        if store.in_every_column:
            by_pass[builder.depth(store.offset, store.value, store.guard)].append(store)
    banded = [(total, store.changed(builder.placed)) for store, total in totals.items()]
    for level in range(1 + max(reductions.values(), default=0)):
        due = (reduction for reduction, depth in reductions.items() if depth == level + 1)
        shares = [(reduction, builder.accumulate(reduction)) for reduction in due]
        builder.store(by_pass[level])
        for total, store in banded:
            if builder.depth(store.value) == level:
                builder.add_to_band(total, store)
        builder.close_loop()
        for reduction, share in shares:
            builder.finish(reduction, share)
    builder.store([store for store in stores if not store.in_every_column])


def _band_body(builder: _Builder, work: Work) -> Body:
    """It goes through a block's rows in rounds, between setting up and storing what it keeps."""
    copies = PrivateCopies(
        builder.frame, private_stores(work) if work.band else [], builder.row_thread
    )
    banded = [store for store in work.stores if store.is_for_band]
    totals = {x: builder.started(x.node.op, x.value, builder.of_columns) for x in banded}
    start = builder.take_body()
    _write(builder, dataclasses.replace(work, stores=copies.redirected(work.stores)), totals)
    rounds = enclosed([("", builder.round)], builder.take_body())
    for store, total in totals.items():
        builder.store_band(total, store)
    return *copies.cleared(), *start, *rounds, *builder.take_body(), *copies.merged()


def _columns_of(work: Work, first: int, count: int) -> Work:
    column = Variable(work.column.name, count)
    placed = substitution({work.column: column.index + first})
    return Work(work.row, column, tuple(store.changed(placed) for store in work.stores))


def _parts(work: Work, schedule: Schedule) -> list[tuple[Work, Schedule]]:
    """A map takes the ragged ends of aligned rows apart, so that its vectors need no masks."""
    columns, width = work.column.size, schedule.width
    is_map = not work.collectives and not work.band and all(x.in_every_column for x in work.stores)
    is_aligned = schedule.along_columns and row_start(work, width) % width is ZERO
    if not is_map or not is_aligned or not columns % width or columns < 2 * width:
        return [(work, schedule)]
    whole = columns - columns % width
    tail = _columns_of(work, whole, columns - whole)
    return [(_columns_of(work, 0, whole), schedule), (tail, schedule._replace(width=1, unroll=1))]


def loop_kernel(frame: Frame, work: Work, schedule: Schedule) -> Body:
    frame.write_to(store.buffer for store in work.stores)
    parts = _parts(work, schedule)
    builders = {_Builder(frame, part, own, resizes=frame.is_padded): part for part, own in parts}
    body = [item for pair in builders.items() for item in _band_body(*pair)]
    builder, work = next(iter(builders.items()))
    loops = [(GRID, builder.block), (CLUSTER, builder.rank), *builder.threads(THREAD)]
    stores = (store.changed(builder.placed) for store in work.stores)
    writes = ((store.buffer, store.offset, store.guard) for store in stores)
    exits = *exit_if_idle(frame, [builder.block], writes), *exit_if(frame, builder.is_outside)
    return enclosed(loops, (*exits, *body))


def in_one_warp(frame: Frame, work: Work, schedule: Schedule) -> tuple[Variable, Variable, Body]:
    """For a warp of another kernel: the number of a block, the lane, and what that block does."""
    builder = _Builder(frame, work, schedule, "I1")
    _write(builder, work, {})
    return builder.block, builder.row_thread, builder.take_body()


def within_block(frame: Frame, work: Work, schedule: Schedule) -> Body:
    """As a part of another kernel, whose block does the work of all blocks in turn."""
    builder = _Builder(frame, work, schedule)
    _write(builder, work, {})
    return enclosed([*builder.threads(SPLIT), ("", builder.block)], builder.take_body())
