"""Typed LLVM values, whose operators emit instructions."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .builder import Builder


class Type(NamedTuple):
    kind: str  # "i", "f" or "p"
    bits: int
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return _spelled(*self)

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def suffix(self) -> str:
        """How the type is spelled in an intrinsic's name."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{self.kind}{self.bits}"


@functools.cache  # There are few types, and every instruction spells several.
def _spelled(kind: str, bits: int, lanes: int) -> str:
    if lanes:
        return f"<{lanes} x {_spelled(kind, bits, 0)}>"
    if kind == "f":
        return "float" if bits == 32 else "double"
    return "ptr" if kind == "p" else f"i{bits}"


def integer(bits: int) -> Type:
    return Type("i", bits)


I1, I8, I16, I32, I64 = (integer(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, PTR = Type("f", 32), Type("f", 64), Type("p", 64)


def literal(type_: Type, number: float) -> str:
    if type_.kind == "f":
        if type_.bits == 32:
            number = struct.unpack("f", struct.pack("f", number))[0]
        return "0x" + struct.pack(">d", number).hex()
    return str(int(number) % (1 << type_.bits))


class Value:
    """Integers are unsigned unless a method says otherwise. `/` divides floats."""

    __slots__ = ("b", "number", "text", "type")

    def __init__(self, b: Builder, type_: Type, text: str, number: float | None = None) -> None:
        self.b, self.type, self.text, self.number = b, type_, text, number

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth value while the code is being written")

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.b.constant(self.type.times(0), other)

    def spread(self, lanes: int) -> Value:
        if self.type.lanes or not lanes:
            return self
        if self.number is not None:
            return self.b.constant(self.type.times(lanes), self.number)
        one = self.type.times(1)
        first = self.b.value(one, f"insertelement {one} poison, {self}, i32 0")
        text = f"shufflevector {first}, {one} poison, <{lanes} x i32> zeroinitializer"
        return self.b.value(self.type.times(lanes), text)

    def _matched(self, *others: Value | float) -> list[Value]:
        values = [self, *map(self.like, others)]
        lanes = max(value.type.lanes for value in values)
        return [value.spread(lanes) for value in values]

    def binary(self, opcode: str, other: Value | float) -> Value:
        x, y = self._matched(other)
        return self.b.value(x.type, f"{opcode} {x}, {y.text}")

    def _arithmetic(self, opcode: str, other: Value | float) -> Value:
        return self.binary("f" + opcode if self.type.kind == "f" else opcode, other)

    def __add__(self, other: Value | float) -> Value:
        return self._arithmetic("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __and__(self, other: Value | int) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self.binary("shl", other)

    def __rlshift__(self, other: int) -> Value:
        return self.like(other) << self

    def __rshift__(self, other: Value | int) -> Value:
        return self.binary("lshr", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.b.value(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def shift_right(self, other: Value | int, signed: bool) -> Value:
        return self.binary("ashr" if signed else "lshr", other)

    def compare(self, relation: str, other: Value | float) -> Value:
        x, y = self._matched(other)
        opcode = "fcmp" if self.type.kind == "f" else "icmp"
        return self.b.value(I1.times(x.type.lanes), f"{opcode} {relation} {x}, {y.text}")

    def _order(self, relation: str, other: Value | float, signed: bool) -> Value:
        prefix = "o" if self.type.kind == "f" else "s" if signed else "u"
        return self.compare(prefix + relation, other)

    def eq(self, other: Value | float) -> Value:
        return self.compare("oeq" if self.type.kind == "f" else "eq", other)

    def ne(self, other: Value | float) -> Value:
        return self.compare("une" if self.type.kind == "f" else "ne", other)

    def lt(self, other: Value | float, signed: bool = False) -> Value:
        return self._order("lt", other, signed)

    def le(self, other: Value | float, signed: bool = False) -> Value:
        return self._order("le", other, signed)

    def gt(self, other: Value | float, signed: bool = False) -> Value:
        return self._order("gt", other, signed)

    def ge(self, other: Value | float, signed: bool = False) -> Value:
        return self._order("ge", other, signed)

    def is_nan(self) -> Value:
        return self.compare("uno", self)

    def select(self, yes: Value | float, no: Value | float) -> Value:
        model = yes if isinstance(yes, Value) else no if isinstance(no, Value) else None
        model = self.b.constant(I32, 0) if model is None else model
        test, x, y = self._matched(model.like(yes), model.like(no))
        test = test if self.type.lanes else self
        return self.b.value(x.type, f"select {test}, {x}, {y}")

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        values = self._matched(*others)
        if name in ("ctlz", "cttz", "abs"):
            values.append(self.b.constant(I1, 0))  # Zero and the least integer are valid inputs.
        result = values[0].type
        return self.b.call(f"llvm.{name}.{result.suffix}", result, *values)

    def min(self, other: Value | int, signed: bool = False) -> Value:
        return self.intrinsic("smin" if signed else "umin", other)

    def max(self, other: Value | int, signed: bool = False) -> Value:
        return self.intrinsic("smax" if signed else "umax", other)

    def keep_here(self) -> None:
        """Stops LLVM from delaying a sum until its use, and spilling its terms meanwhile."""
        self.b.unit.declarations["llvm.fake.use"] = "declare void @llvm.fake.use(...)"
        self.b.emit(f"call void (...) @llvm.fake.use({self})")

    def reduce(self, name: str) -> Value:
        return self.b.call(
            f"llvm.vector.reduce.{name}.{self.type.suffix}", self.type.times(0), self
        )

    def convert(self, opcode: str, type_: Type) -> Value:
        result = type_.times(self.type.lanes)
        if result == self.type:
            return self
        return self.b.value(result, f"{opcode} {self} to {result}")

    def resize(self, bits: int, signed: bool = False) -> Value:
        if self.type.kind == "f":
            return self.convert("fptrunc" if bits == 32 else "fpext", Type("f", bits))
        opcode = "trunc" if bits < self.type.bits else "sext" if signed else "zext"
        return self.convert(opcode, integer(bits))

    def as_int(self) -> Value:
        opcode = "ptrtoint" if self.type.kind == "p" else "bitcast"
        return self.convert(opcode, integer(self.type.bits))

    def as_float(self) -> Value:
        return self.convert("bitcast", Type("f", self.type.bits))

    def as_pointer(self) -> Value:
        return self.convert("inttoptr", PTR)

    def to_mask(self) -> Value:
        """A bit for each of the 32 lanes of a condition."""
        if not self.type.lanes:
            return self.resize(32, signed=True)
        return self.b.value(I32, f"bitcast {self} to i32")

    def to_lanes(self) -> Value:
        """The inverse of `to_mask`."""
        return (self & self.b.vector(I32, (1 << lane for lane in range(32)))).ne(0)

    def lane(self, index: Value | int) -> Value:
        if not self.type.lanes:
            return self
        position = self.b.constant(I32, index) if isinstance(index, int) else index
        return self.b.value(self.type.times(0), f"extractelement {self}, {position}")

    def shuffle(self, indices: Iterable[int], second: Value | None = None) -> Value:
        if (indices := list(indices)) == list(range(self.type.lanes)):
            return self
        order = self.b.vector(I32, indices)
        text = f"shufflevector {self}, {self if second is None else second}, {order}"
        return self.b.value(self.type.times(order.type.lanes), text)

    def at(self, offset: Value | int) -> Value:
        """This pointer, moved by a number of bytes."""
        distance = self.b.constant(I64, offset) if isinstance(offset, int) else offset.resize(64)
        return self.b.value(PTR, f"getelementptr i8, {self}, {distance}")

    def load(self, type_: Type, volatile: bool = False) -> Value:
        text = f"load {'volatile ' * volatile}{type_}, {self}, align {max(1, type_.bits // 8)}"
        return self.b.value(type_, text)

    def load_unaligned(self, type_: Type) -> Value:
        return self.b.value(type_, f"load {type_}, {self}, align 1")

    def store(self, value: Value, volatile: bool = False) -> None:
        alignment = max(1, value.type.bits // 8)
        self.b.emit(f"store {'volatile ' * volatile}{value}, {self}, align {alignment}")

    def store_lanes(self, value: Value, mask: Value) -> None:
        """Stores the lanes in `mask`, and keeps the others."""
        self.store(mask.to_lanes().select(value, self.load(value.type.times(32))))
