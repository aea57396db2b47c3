"""Turns expressions into statements, each inside the loops that its value varies with."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...grammar.kernels import Affine, Loop, Place, Statement
from ...grammar.kernels.opcodes import OPCODES
from ...grammar.kernels.program import ASSERT, LETTERS, ONCHIP, REDUCE, UNROLL, USE, VECTOR
from ...grammar.kernels.writer import reciprocal
from ..graph.buffers import Buffer
from ..graph.centred import KINDS
from ..graph.expressions import TRUE, Expr, and_then, constant, identity, within
from ..graph.functions import by_reciprocal
from ..graph.indices import (
    ZERO,
    Atom,
    Gathered,
    Index,
    Quotient,
    Remainder,
    Size,
    Variable,
    opened,
    transparent,
)
from ..graph.terms import Term, walk
from ..graph.types import BF16, BOOL, F16, F32, S32, S64, Type
from .frames import Frame
from .opcodes import conversion, opcode

Varying = frozenset[Variable]
NO_STEP = Variable("I7", 1)
_DEEPEST = 64


class _TooDeepError(Exception):
    """Its arguments are an expression and its mask."""


class Value(NamedTuple):
    operand: Place | Affine | float
    varies: Varying = frozenset()  # with the step, and with the tile's indices


@functools.lru_cache(maxsize=4096)
def _form(atom: Atom) -> list[str]:
    """What it is made of, without any of its numbers."""
    return sorted(
        repr(x) if isinstance(x, Variable | Size) else x.op or type(x).__name__ for x in walk(atom)
    )


class Statements:
    """`guards` hold for the threads inside the work, and keep the others out of memory.

    Each applies to what depends on one of its coordinates.
    """

    def __init__(
        self,
        frame: Frame,
        step: Variable,
        tile: Sequence[Variable],
        guards: Sequence[tuple[Expr, Varying]] = (),
    ) -> None:
        self.step = step
        self.tile = [x for x in tile if x.size > 1]
        self._guards = guards
        self.frame, self._vector = frame, tile[-1]
        self.outside: list[Loop | Statement] = []
        self.inside: list[Loop | Statement] = []  # the loop over the steps
        self.known: dict[tuple[Term, Expr], Value] = {}
        self._open = None
        self._touches: dict[Term, bool] = {}
        self._depth = 0

    @classmethod
    def over(cls, frame: Frame, *tile: Variable) -> "Statements":
        """With no loop over steps, and no guards."""
        return Statements(frame, NO_STEP, tile or (NO_STEP,))

    def register(self, type: Type, varies: Iterable[Variable]) -> Value:
        number = next(self.frame.numbers)
        varies = frozenset(varies)
        subscripts = tuple(Affine.named(x.name) for x in self.tile if x in varies)
        return Value(Place(f"{'P' if type is BOOL else 'R'}{number}", subscripts), varies)

    def statement(self, name: str, *values: Value, when: Value | None = None) -> Statement:
        predicate = when.operand if when else None
        assert predicate is None or isinstance(predicate, Place)
        return Statement(name, tuple(x.operand for x in values), predicate=predicate)

    def add(self, varies: Varying, *statements: Statement, alone: bool = False) -> None:
        """Arithmetic shares its loops with what came just before, and all else has its own."""
        body = self.inside if self.step in varies else self.outside
        loops = [x for x in self.tile if x in varies]
        alone = alone or any(statement.opcode not in OPCODES for statement in statements)
        items: tuple[Loop | Statement, ...] = statements
        if self._open and not alone and self._open[0] == varies and body[-1:] and loops:
            items = (*self._open[1], *statements)
            body.pop()
        self._open = None if alone else (varies, items)
        for x in reversed(loops):
            kind = VECTOR if x is self._vector and statements[0].element else UNROLL
            items = (Loop(kind, x.name, Affine((), x.size), items),)
        body += items

    def extend(self, other: "Statements | Iterable[Loop | Statement]") -> None:
        """Adds statements that were written apart, as over other tiles."""
        self.outside += other.outside if isinstance(other, Statements) else other
        self._open = None

    def close_loop(self) -> None:
        if self.inside:
            self.outside.append(
                Loop("", self.step.name, Affine((), self.step.size), (*self.inside,))
            )
        self.inside, self._open = [], None
        self.known = {key: x for key, x in self.known.items() if self.step not in x.varies}

    def compute(self, name: str, type: Type, *sources: Value, when: Value | None = None) -> Value:
        varies = frozenset().union(*(x.varies for x in (*sources, when) if x))
        result = self.register(type, varies)
        self.add(varies, self.statement(name, result, *sources, when=when))
        return result

    def in_register(self, value: Value, type: Type, varies: Varying = frozenset()) -> Value:
        """It also varies with `varies`."""
        if isinstance(value.operand, Place) and varies <= value.varies:
            return value
        return self.compute(opcode("mov", type), type, Value(value.operand, value.varies | varies))

    def started(self, op: str, like: Expr, varies: Varying) -> Value:
        """A register of its own."""
        return self.in_register(self.value(identity(op, like.type)), like.type, varies)

    def across(self, family: str, name: str, result: Value, value: Value, by: Variable) -> None:
        index = Value(Affine.named(by.name))
        self.add(result.varies, self.statement(f"{family}.{name}", result, value, index))

    def reduced(self, op: str, type: Type, value: Value, by: Variable) -> Value:
        """Over the threads that differ only in one coordinate. Each of them gets the result."""
        if by.size == 1:
            return value
        result = self.register(type, value.varies)
        self.across(REDUCE, opcode(op, type), result, value, by)
        return result

    def named(self, value: Value, type: Type) -> Expr:
        """An expression that stands for a register."""
        expr = Expr("register", type, str(value.operand), self.step in value.varies)
        self.known[expr, TRUE] = value
        return expr

    def held(self, index: Index) -> Index:
        """The same number, computed here once, for the statements of slots within to use."""
        if not index.terms:
            return index
        number, type = self._number(index - index.low, TRUE)
        return Gathered(self.named(number, type), index.high - index.low + 1).index + index.low

    def folded(self, op: str, operand: Expr, over: Varying, steps: Varying = frozenset()) -> Expr:
        """Over some of the tile's indices, afresh for each of `steps`."""
        expr = Expr("folded", operand.type, op, operand, *sorted(over, key=str))
        if (expr, TRUE) not in self.known:
            fuses = (op, operand.op) == ("add", "mul") and operand.type.is_float
            values = [self.value(x) for x in (operand.arguments if fuses else [operand])]
            varies = over.union(steps, *(x.varies for x in values))
            self.known[expr, TRUE] = part = self.started(op, operand, varies - over)
            sources = (*values, part) if fuses else (part, *values)
            name = opcode("fma" if fuses else op, operand.type)
            self.add(varies, self.statement(name, part, *sources), alone=True)
        return self.named(self.known[expr, TRUE], operand.type)

    def condition(self, mask: Expr) -> Value | None:
        return None if mask is TRUE else self.in_register(self.value(mask), BOOL)

    def guarded(self, mask: Expr, *terms: Term) -> Expr:
        """The mask, and the guards of the coordinates that it and these terms depend on."""
        variables = mask.variables.union(*(term.variables for term in terms))
        for guard, coordinates in self._guards:
            mask = mask if coordinates.isdisjoint(variables) else guard & mask
        return mask

    def affine(self, index: Index, mask: Expr) -> Value:
        index = opened(index)
        # An index sorts its terms by their factors, and those differ between buckets.
        terms = (
            sorted(index.terms, key=lambda x: _form(x[0])) if self.frame.is_padded else index.terms
        )
        atoms = [(self._atom(atom, mask), factor) for atom, factor in terms]
        total = Affine.of(((str(x.operand), factor) for x, factor in atoms), index.constant)
        return Value(total, frozenset().union(*(x.varies for x, _ in atoms)))

    def element(self, buffer: Buffer, offset: Index, mask: Expr) -> Value:
        subscript, varies = self.affine(offset, mask)
        assert isinstance(subscript, Affine)
        return Value(Place(self.frame.name_of(buffer), (subscript,)), varies)

    def located(self, buffer: Buffer, offset: Index, mask: Expr) -> tuple[Index, Expr]:
        """The offset in memory, and the mask without the elements that do not exist."""
        real, exists = buffer.located(offset)
        return real, and_then(mask, exists)

    def stored(self, value: Expr, buffer: Buffer, mask: Expr = TRUE) -> Value:
        """The register to store in an array."""
        if value.op == "cast" and value.type is buffer.type and buffer.type in (F16, BF16):
            value = value.arguments[0].widened  # The store rounds.
        return self.in_register(self.value(value, mask), buffer.type)

    def put(
        self,
        buffer: Buffer,
        offset: Index,
        value: Expr,
        mask: Expr = TRUE,
        varies: Varying | None = None,
    ) -> None:
        """Stores a value whose own loads are safe everywhere, by default over the whole tile."""
        varies = frozenset(self.tile) if varies is None else varies
        source = self.stored(value, buffer)
        name = f"ST{LETTERS[self.frame.space_of(buffer)]}"
        offset, mask = self.located(buffer, offset, mask)
        element = self.element(buffer, offset, TRUE)
        when = self.condition(mask)
        self.add(varies, self.statement(name, element, source, when=when))

    def use(
        self,
        routine: Any,
        *sums: Index | tuple[Buffer, Index],
        slots: Iterable[Loop] = (),
        when: Expr = TRUE,
    ) -> None:
        """A pair stands for an address: so many bytes into an array in shared memory."""
        operands = []
        for array, offset in (x if isinstance(x, tuple) else (None, x) for x in sums):
            total = self.affine(offset, TRUE).operand
            assert isinstance(total, Affine)
            operands.append(total + Affine.named(self.frame.name_of(array)) if array else total)
        settings = json.dumps(dataclasses.asdict(routine))
        holds = self.condition(when)
        self.outside += slots
        name = f"{USE}.{type(routine).__name__.lower()}"
        statement = self.statement(name, when=holds)
        self.add(frozenset(), dataclasses.replace(statement, operands=(settings, *operands)))

    def _number(self, index: Index, mask: Expr, type: Type | None = None) -> tuple[Value, Type]:
        type = type or (S32 if max(-index.low, index.high) < 1 << 31 else S64)
        return self.compute(
            "LEA" if type is S32 else "LEA.64", type, self.affine(index, mask)
        ), type

    def _atom(self, atom: Atom, mask: Expr) -> Value:
        if isinstance(atom, Variable):
            return Value(Place(atom.name), frozenset([atom]) & {self.step, *self.tile})
        if isinstance(atom, Gathered):
            return self.in_register(self.value(atom.value, mask), atom.value.type)
        if isinstance(atom, Size):
            return self.value(atom.buffer.load(ZERO))
        assert isinstance(atom, Quotient | Remainder)
        if (key := self._key(atom, mask)) not in self.known:
            self.known[key] = self._divided(atom, mask)
        return self.known[key]

    def _divided(self, atom: Quotient | Remainder, mask: Expr) -> Value:
        # A divisor that is a power of two in this bucket may not be in the next.
        is_any = self.frame.is_padded and atom.of.high < 1 << 31
        if isinstance(atom, Remainder) and (is_any or atom.divisor & atom.divisor - 1):
            whole = self._atom(Quotient(atom.of, atom.divisor), mask)
            total, varies = self.affine(atom.of, mask)
            assert isinstance(total, Affine)
            left = Value(total + Affine.of([(str(whole.operand), -atom.divisor)], 0), varies)
            return self.compute(*(("LEA", S32) if atom.size < 1 << 31 else ("LEA.64", S64)), left)
        if atom.of.high >> 63:
            raise OverflowError(f"the index {atom} does not fit in 64 bits")
        number, type = self._number(atom.of, mask)
        if isinstance(atom, Remainder):
            return self.compute(opcode("and", type), type, number, Value(atom.divisor - 1))
        if is_any:
            return self.compute("IQUO", type, number, Value(atom.divisor))
        shift = atom.divisor.bit_length() - 1
        if atom.divisor & atom.divisor - 1:
            factor, shift = reciprocal(atom.divisor, type.bits)
            number = self.compute(opcode("mulhi", type), type, number, Value(factor))
        return self.compute("SHR.U32" if type is S32 else "LSHR", type, number, Value(shift))

    def _key(self, term: Term, mask: Expr) -> tuple[Term, Expr]:
        if isinstance(term, Expr) and term.op == "load" and self._vector in mask.variables:
            return term, self._shared_by_lanes(*term.arguments, mask=mask)
        return term, mask if self._reads_memory(term) else TRUE

    def _shared_by_lanes(self, buffer: Buffer, offset: Index, *, mask: Expr) -> Expr:
        """A vector's lanes load a common element once, so only its array's bounds mask it."""
        is_common = self._vector not in offset.variables and not offset.is_from_data
        is_constant = self.frame.space_of(buffer) != ONCHIP and not self.frame.is_written(buffer)
        return within(offset, buffer.memory.storage_size) if is_common and is_constant else mask

    def _reads_memory(self, term: Term) -> bool:
        """Or checks an index. A collective's own reads do not depend on where it is used."""
        touches = self._touches
        for part in () if term in touches else walk(term, skips=touches.__contains__):
            inherits = part.op not in ("reduce", "scan") and any(map(touches.get, part.children))
            touches[part] = inherits or part.op in ("load", "checked")
        return touches[term]

    def value(self, expr: Expr, mask: Expr = TRUE) -> Value:
        """Where recursion would go too deep, it does the inner part first and starts again."""
        if self._depth:
            return self._recursed(expr, mask)
        waiting = [(expr, mask)]
        while True:
            try:
                value = self._recursed(*waiting[-1])
            except _TooDeepError as error:
                waiting.append(error.args)
                self._depth = 0
                continue
            waiting.pop()
            if not waiting:
                return value

    def _recursed(self, expr: Expr, mask: Expr) -> Value:
        if (key := self._key(expr, mask)) not in self.known:
            if self._depth > _DEEPEST:
                raise _TooDeepError(expr, mask)
            self._depth += 1
            self.known[key] = self.known.get((expr, TRUE)) or self.evaluate(expr, key[1])
            self._depth -= 1
        return self.known[key]

    def evaluate(self, expr: Expr, mask: Expr) -> Value:
        op, type, arguments = expr.op, expr.type, expr.arguments
        if op == "constant":
            return Value(expr.number if type.is_float else int(expr.number))
        if op == "register":  # Other statements have named it.
            return Value(Place(arguments[0]))
        if op == "index":
            return self._number(arguments[0], mask, type.compute_type)[0]
        if op == "negative":
            return self._is_negative(arguments[0], mask)
        if op == "load":
            return self.load(arguments[0], arguments[1], mask)
        if op == "centred":
            return self.value(KINDS[arguments[0]].term(*arguments[1:]), mask)
        if op == "div" and type is F32 and self._shares_divisor(expr, mask):
            return self.value(by_reciprocal(*arguments), mask)
        if op == "checked":
            holds = self.in_register(self.value(arguments[1], mask), BOOL)
            when = self.condition(self.guarded(mask, expr))
            varies = holds.varies | (when.varies if when else frozenset())
            self.add(varies, self.statement(ASSERT, holds, when=when))
            return self.value(arguments[0], mask)
        if op == "after":
            self.value(arguments[1], mask)
            return self.value(arguments[0], mask)
        if op in ("where", "masked"):
            holds = self.value(arguments[0], mask)
            inner = and_then(mask, arguments[0]) if op == "masked" else mask
            first = self.value(arguments[1], inner)
            is_load = arguments[1].op == "load" and (arguments[1], TRUE) not in self.known
            is_load = is_load and self._key(arguments[1], inner)[1] is inner
            if op == "masked" and is_load and arguments[2] is constant(0, type):
                return first  # The load itself gives 0.
            return self.compute(
                opcode(op, type), type, first, self.value(arguments[2], mask), holds
            )
        sources = [self.value(argument, mask) for argument in arguments]
        given = arguments[0].type
        if op in ("bits", "narrow"):
            return self.in_register(sources[0], given)
        name = conversion(given, type) if op == "cast" else opcode(op, given)
        return self.compute(name, type, *sources) if name else sources[0]

    def _is_negative(self, index: Index, mask: Expr) -> Value:
        """The tile's part is known once unrolled, so each element needs only a comparison."""
        index = opened(index)
        own = Index(tuple(term for term in index.terms if term[0] in self.tile), 0)
        reach = max(-index.low, index.high) + own.high - own.low
        type = S32 if reach < 1 << 31 else S64
        limit = self._number(0 - own, mask, type)[0] if own.terms else Value(0)
        return self.compute(
            opcode("lt", type), BOOL, self._number(index - own, mask, type)[0], limit
        )

    def _shares_divisor(self, quotient: Expr, mask: Expr) -> bool:
        above, below = (self.value(argument, mask).varies for argument in quotient.arguments)
        is_shared = quotient.arguments[1].number or not below.issuperset(above & {*self.tile})
        return quotient.arguments[0].number != 1 and bool(is_shared)

    def load(self, buffer: Buffer, offset: Index, mask: Expr) -> Value:
        inside = (
            not offset.is_from_data and offset.low >= 0 and offset.high < buffer.memory.storage_size
        )
        inside &= self.frame.space_of(buffer) != ONCHIP  # Its padding is never written.
        inside &= transparent(offset) is offset  # In a larger bucket it may not be.
        real, wanted = self.located(buffer, offset, mask if inside else self.guarded(mask, offset))
        return self.loaded(buffer, self.element(buffer, real, mask), wanted)

    def loaded(self, buffer: Buffer, element: Value, mask: Expr) -> Value:
        when = self.condition(mask)
        letter = LETTERS[self.frame.space_of(buffer)]
        when = None if letter == "R" else when
        return self.compute(f"LD{letter}{'.Z' * bool(when)}", buffer.type, element, when=when)
