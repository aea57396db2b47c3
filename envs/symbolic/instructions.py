"""What each PTX instruction computes, as a `Value`. The tests hold every rule to the CPU device.

Integer arithmetic becomes plain operations. Any other instruction that depends only on its
operands stays a `call`.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...grammar.ptx.syntax import TYPE_BITS
from .values import (
    Unsupported,
    Value,
    binary,
    concat,
    constant,
    extract,
    inverted,
    joined,
    made,
    pieces,
    resized,
    select,
)

FLOAT_RELATIONS = {"eq", "ne", "lt", "le", "gt", "ge", "num", "nan"}
FLOAT_RELATIONS |= {f"{x}u" for x in ("eq", "ne", "lt", "le", "gt", "ge")}
_RELATIONS = {"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"}
_LOGIC = {"and", "or", "xor"}
_ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}
_PACKED_BITS = {"e4m3x2": 16, "e5m2x2": 16}
_PURE = {"add", "sub", "mul", "mad", "fma", "div", "rcp", "sqrt", "rsqrt", "abs", "neg", "min"}
_PURE |= {"max", "ex2", "lg2", "sin", "cos", "tanh", "testp", "copysign", "cvt", "slct", "fns"}
_PURE |= {"lop3", "prmt", "shf", "popc", "clz", "bfind", "brev", "dp4a", "dp2a", "bfe", "bfi"}
_PURE |= {"bmsk", "szext", "mul24", "mad24"}
_VIDEO = ("vadd", "vsub", "vavrg", "vabsdiff", "vmin", "vmax", "vset")


class Op(NamedTuple):
    opcode: str
    modifiers: tuple[str, ...]
    count: int  # of its sources  # pyright: ignore[reportIncompatibleMethodOverride]
    # A source by its place from 0: as a type, or without one as wide as its register.
    source: Callable[[int, str, bool], Value]
    carry: Callable[[Value | None], Value]  # reads the flag, and with a value sets it

    @property
    def types(self) -> list[str]:
        return [x for x in self.modifiers if x in TYPE_BITS or x in _PACKED_BITS]

    @property
    def bits(self) -> int:
        return TYPE_BITS[self.types[-1]]

    @property
    def sign(self) -> str:
        """The first letter of the operations that it needs: s or u."""
        return "s" if self.types[-1][0] == "s" else "u"

    def read(self, place: int, type_: str = "") -> Value:
        return self.source(place, type_ or self.types[-1], True)

    def sources(self, count: int) -> list[Value]:
        return [self.read(place) for place in range(count)]


def _clamped(wide: Value, bits: int, signed: bool) -> Value:
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    return resized(binary("smin", binary("smax", wide, low), high), bits)


def _summed(op: Op, a: Value, b: Value) -> Value:
    """As on the GPU, a subtraction adds the complement, so its carry is set unless it borrows."""
    subtracts, carries_in = op.opcode.startswith("sub"), op.opcode.endswith("c")
    if "sat" in op.modifiers:
        return _clamped(binary(op.opcode, *(resized(x, 64, True) for x in (a, b))), 32, True)
    if not carries_in and "cc" not in op.modifiers:
        return binary("sub" if subtracts else "add", a, b)
    carry = op.carry(None) if carries_in else constant(1, subtracts)
    x, y, z = (resized(v, a.bits + 1) for v in (a, inverted(b) if subtracts else b, carry))
    total = binary("add", binary("add", x, y), z)
    if "cc" in op.modifiers:
        op.carry(extract(total, a.bits, 1))
    return resized(total, a.bits)


def _product(op: Op) -> Value:
    if "lo" in op.modifiers:
        return binary("mul", op.read(0), op.read(1))
    a, b = (resized(x, 2 * op.bits, op.sign == "s") for x in op.sources(2))
    whole = binary("mul", a, b)
    return whole if "wide" in op.modifiers else pieces(whole, op.bits)[1]


def _multiply_add(op: Op) -> Value:
    product = _product(op)
    return _summed(op, product, op.read(2, f"b{product.bits}"))


def _short_product(op: Op) -> Value:
    a, b = (resized(resized(x, 24), 32, op.sign == "s") for x in op.sources(2))
    product = binary("mul", a, b)
    return binary("add", product, op.read(2)) if op.opcode == "mad24" else product


def _divided(op: Op) -> Value:
    a, b = op.sources(2)
    result = binary(op.sign + op.opcode, a, b)
    return select(binary("eq", b, 0), constant(op.bits, -1), result)  # as recorded on the H100


def _absolute(op: Op) -> Value:
    (a,) = op.sources(1)
    if op.bits == 32 and a.number is None:
        return made("call", 32, [a], "abs.s32")
    return binary("smax", a, binary("sub", constant(op.bits, 0), a))


def _distance(op: Op) -> Value:
    a, b, c = op.sources(3)
    return binary("add", c, binary("sub", *(binary(op.sign + x, a, b) for x in ("max", "min"))))


def _field(op: Op, first: int) -> tuple[Value, Value, Value]:
    """A field's position and length, and as many ones as it is long."""
    position, length = (binary("and", op.read(x, "u32"), 0xFF) for x in (first, first + 1))
    return position, length, inverted(binary("shl", constant(32, -1), length))


def _extract(op: Op) -> Value:
    position, length, ones = _field(op, 1)
    field = binary(op.sign + "shr", op.read(0), position)
    if op.sign == "u":
        return binary("and", field, ones)
    spare = binary("sub", constant(32, 32), binary("umin", length, 32))
    return binary("sshr", binary("shl", field, spare), spare)


def _insert(op: Op) -> Value:
    (a, b), (position, _, ones) = op.sources(2), _field(op, 2)
    hole = binary("shl", ones, position)
    moved = binary("and", binary("shl", a, position), hole)
    return binary("or", binary("and", b, inverted(hole)), moved)


def _counted(op: Op) -> Value:
    """Those of 64 bits are made of those of 32."""
    low, *high = (made("call", 32, [x], f"{op.opcode}.b32") for x in pieces(op.read(0), 32))
    if not high:
        return low
    if op.opcode == "clz":
        return select(binary("eq", high[0], 32), binary("add", low, 32), high[0])
    return binary("add", low, high[0]) if op.opcode == "popc" else concat(high[0], low)


def _tests(op: Op) -> list[Value]:
    """The comparison of each element, and then for one element its opposite."""
    (a, b), type_ = op.sources(2), op.types[-1]
    if "f" in type_:
        relation = next(x for x in op.modifiers if x in FLOAT_RELATIONS)
        name = ".".join(["setp", relation, *{"ftz"} & set(op.modifiers), type_.removesuffix("x2")])
        halves = (pieces(x, 16 if "x2" in type_ else op.bits) for x in (a, b))
        tests = [made("call", 1, pair, name) for pair in zip(*halves, strict=True)]
    else:
        relation = next(x for x in op.modifiers if x in _RELATIONS)
        a, b = (b, a) if relation in ("gt", "le", "hi", "ls") else (a, b)
        sign = "u" if relation in ("lo", "ls", "hi", "hs") else op.sign
        holds = binary("eq" if relation in ("eq", "ne") else sign + "lt", a, b)
        tests = [inverted(holds) if relation in ("ne", "le", "ge", "ls", "hs") else holds]
    tests += [inverted(tests[0])] * (len(tests) == 1)
    for logic in _LOGIC & set(op.modifiers):
        tests = [binary(logic, x, op.read(2, "pred")) for x in tests]
    return tests


def _set(op: Op) -> Value:
    target, tests = op.types[0], _tests(op)[: 1 + ("x2" in op.types[-1])]
    bits, true = TYPE_BITS[target] // len(tests), _ONE.get(target.removesuffix("x2"), -1)
    return joined([select(x, constant(bits, true), constant(bits, 0)) for x in tests])


def _convert(op: Op) -> Value:
    to, (a,) = op.types[0], op.sources(1)
    if "sat" in op.modifiers:
        wide = resized(a, max(a.bits, TYPE_BITS[to]) + 2, op.sign == "s")
        return _clamped(wide, TYPE_BITS[to], to[0] == "s")
    return resized(a, TYPE_BITS[to], op.sign == "s")


def _sum(op: Op) -> Value:
    return _summed(op, op.read(0), op.read(1))


def _plain(op: Op) -> Value:
    name = op.opcode if op.opcode in _LOGIC else op.sign + op.opcode
    return binary(name, op.read(0), op.read(1))


# Each rule for integers, and the modifiers beside types that it knows.
_INTEGER_RULES: dict[str, tuple[Callable[[Op], Value], set[str]]] = {
    **dict.fromkeys(("add", "sub"), (_sum, {"sat", "cc"})),
    **dict.fromkeys(("addc", "subc"), (_sum, {"cc"})),
    "mul": (_product, {"lo", "hi", "wide"}),
    **dict.fromkeys(("mad", "madc"), (_multiply_add, {"lo", "hi", "wide", "cc"})),
    **dict.fromkeys(("mul24", "mad24"), (_short_product, {"lo"})),
    **dict.fromkeys(("div", "rem"), (_divided, set())),
    **dict.fromkeys(("min", "max", *_LOGIC), (_plain, set())),
    **dict.fromkeys(("popc", "clz", "brev"), (_counted, set())),
    "neg": (lambda op: binary("sub", constant(op.bits, 0), op.read(0)), set()),
    "abs": (_absolute, set()),
    "sad": (_distance, set()),
    "not": (lambda op: inverted(op.read(0)), set()),
    "cnot": (lambda op: resized(binary("eq", op.read(0), 0), op.bits), set()),
    "shl": (lambda op: binary("shl", op.read(0), op.read(1, "u32")), set()),
    "shr": (lambda op: binary(op.sign + "shr", op.read(0), op.read(1, "u32")), set()),
    "bfe": (_extract, set()),
    "bfi": (_insert, set()),
    "cvt": (_convert, {"sat"}),
}


def _call(op: Op) -> Value:
    first, last = op.types[0], op.types[-1]
    bits = _PACKED_BITS.get(first) or TYPE_BITS[first]
    if op.opcode == "cvt" and "pack" not in op.modifiers:
        operands = [op.read(at, "b16" if last in _PACKED_BITS else last) for at in range(op.count)]
    else:
        operands = [op.source(at, last, False) for at in range(op.count)]
        bits = {"testp": 1, "bfind": 32, "cvt": 32}.get(op.opcode, bits)
    return made("call", bits, operands, ".".join((op.opcode, *op.modifiers)))


def results_of(op: Op) -> list[Value]:
    """The result, and for `setp` the one behind the bar."""
    types, others = op.types, set(op.modifiers) - set(op.types)
    integers = all(x == "pred" or x[0] in "bus" and x[1:].isdigit() for x in types)
    rule, known = _INTEGER_RULES.get(op.opcode, (None, set()))
    if op.opcode in ("bfe", "bfi") and types[-1:] and op.bits == 64:
        rule = None
    if types and op.opcode in ("setp", "set"):
        if not others - _RELATIONS - FLOAT_RELATIONS - _LOGIC - {"ftz"}:
            return _tests(op) if op.opcode == "setp" else [_set(op)]
    elif types and op.opcode in ("mov", "selp") and not others:
        chosen = op.read(0)
        return [chosen if op.opcode == "mov" else select(op.read(2, "pred"), chosen, op.read(1))]
    elif types and rule and integers and not others - known:
        return [rule(op)]
    elif types and "cc" not in others and (op.opcode in _PURE or op.opcode.startswith(_VIDEO)):
        return [_call(op)]
    raise Unsupported(f"there is no rule for {'.'.join((op.opcode, *op.modifiers))}")
