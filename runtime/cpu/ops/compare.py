"""Comparison and selection."""

from ....grammar.ptx.syntax import TYPE_BITS
from ..compiler.op import Op, handles
from ..ir import Value, integer
from .bits import BIT_TYPES
from .formats import FLOAT_TYPES, FORMATS, SINGLE, flush, halves, join_halves, widen
from .integers import INTEGERS

_ORDERED = ("eq", "ne", "lt", "le", "gt", "ge")
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FLOAT_RELATIONS = {
    **{name: "o" + name for name in _ORDERED},
    **{name + "u": "u" + name for name in _ORDERED},
    "num": "ord",
    "nan": "uno",
}
_SELECTABLE = (*BIT_TYPES, *INTEGERS, "f32", "f64")


def _tests(op: Op, type_: str) -> tuple[list[Value], list[Value]]:
    """The comparison of each element, and its opposite, both combined with the predicate."""
    combine = op.pick("and", "or", "xor")
    a, b, *predicate = op.sources(type_, type_, *["pred"] * bool(combine))
    if type_ in FLOAT_TYPES:
        relation, format_ = _FLOAT_RELATIONS[op.need(*_FLOAT_RELATIONS)], FORMATS[type_]
        ftz = type_ != "f64" and op.has("ftz")
        pairs = zip(halves(a), halves(b), strict=True) if type_.endswith("x2") else [(a, b)]
        widened = [[widen(flush(x, format_) if ftz else x, format_) for x in p] for p in pairs]
        tests = [x.compare(relation, y) for x, y in widened]
    else:
        relation = op.need(*_ORDERED, *_UNSIGNED)
        order = "s" if type_[0] == "s" and relation not in _UNSIGNED else "u"
        relation = _UNSIGNED.get(relation, relation)
        tests = [a.compare(relation if relation in ("eq", "ne") else order + relation, b)]
    opposites = [~test for test in tests]
    if combine:
        tests, opposites = (
            [x.binary(combine, predicate[0]) for x in xs] for xs in (tests, opposites)
        )
    return tests, opposites


@handles("setp")
def set_predicate(op: Op) -> None:
    tests, opposites = _tests(op, op.need(*BIT_TYPES, *INTEGERS, *FLOAT_TYPES))
    op.result(tests[0], tests[1] if len(tests) == 2 else opposites[0])


@handles("set")
def set_value(op: Op) -> None:
    target = op.need("u16", "s16", "u32", "s32", "f32", "f16", "f16x2", "bf16", "bf16x2")
    tests, _ = _tests(op, op.need(*BIT_TYPES, *INTEGERS, *FLOAT_TYPES))
    if target[0] in "fb":
        op.has("ftz")  # The result is 0 or 1, whatever the source's type.
    element = integer(TYPE_BITS[target] // len(tests))
    true = op.b.constant(element, FORMATS[target].one if target in FORMATS else -1)
    values = [test.select(true, 0) for test in tests]
    op.result(join_halves(*values) if len(values) == 2 else values[0])


@handles("selp")
def select(op: Op) -> None:
    type_ = op.need(*_SELECTABLE)
    a, b, test = op.sources(type_, type_, "pred")
    op.result(test.select(a, b))


@handles("slct")
def select_by_sign(op: Op) -> None:
    type_, tested = op.need(*_SELECTABLE), op.need("s32", "f32")
    a, b, c = op.sources(type_, type_, tested)
    c = flush(c, SINGLE) if tested == "f32" and op.has("ftz") else c
    op.result(c.ge(0, signed=True).select(a, b))
