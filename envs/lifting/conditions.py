"""Conditions as comparisons and selections, since the language has no logic on predicates."""

from typing import NamedTuple

from ...grammar import Immediate
from ..symbolic.values import Unsupported
from .calls import widened
from .emitter import ZERO, Emitter, Word, word

_OPPOSITE = {"eq": "NE", "ne": "EQ", "lt": "GE", "le": "GT", "gt": "LE", "ge": "LT"}


class Branch(NamedTuple):
    """If `test` holds the answer is `yes`, and otherwise `no`. A test is a predicate's number."""

    test: "Condition | Word"
    yes: "Condition" = True
    no: "Condition" = False


Condition = Branch | bool


class Chooser:
    def __init__(self, emit: Emitter) -> None:
        self._emit, self._known = emit, dict[tuple[int, Word, Word], tuple[Condition, Word]]()

    def __call__(self, condition: Condition | Word, yes: Word, no: Word) -> Word:
        if isinstance(condition, bool) or yes == no:
            return yes if condition else no
        if not isinstance(condition, Branch):
            return self._emit("SEL", yes, no, condition)
        if (key := (id(condition), yes, no)) not in self._known:
            sides = (self(x, yes, no) for x in (condition.yes, condition.no))
            self._known[key] = condition, self(condition.test, *sides)
        return self._known[key][1]


def integers_compared(emit: Emitter, op: str, a: list[Word], b: list[Word]) -> Condition:
    """`eq`, `ult` or `slt` on whole words, the lowest first."""
    name = {"eq": "ISETP.EQ", "ult": "ISETP.LT.U32", "slt": "ISETP.LT"}[op]
    same = isinstance(a[-1], Immediate) and a[-1] == b[-1]
    top = op == "eq" if same else Branch(emit(name, a[-1], b[-1]))
    if not a[1:]:
        return top
    rest = integers_compared(emit, op.replace("slt", "ult"), a[:-1], b[:-1])
    return rest if same else Branch(emit("ISETP.EQ", a[-1], b[-1]), rest, op != "eq" and top)


def floats_compared(emit: Emitter, mnemonic: str, operands: list[Word], nearly: bool) -> Condition:
    """`setp` or `testp`."""
    opcode, relation, *others, type_ = mnemonic.split(".")
    if others and not nearly or type_ == "f64" or relation in ("normal", "subnormal"):
        raise Unsupported(f"the language has no instruction for {mnemonic}")
    a, b = (widened(emit, x, type_) for x in (operands[0], operands[-1]))
    if opcode == "testp" and relation in ("finite", "infinite"):
        a, b, relation = emit("FABS", a), word(0x7F800000), "lt" if relation == "finite" else "eq"
    if relation in ("nan", "notanumber", "num", "number"):
        is_nan = relation in ("nan", "notanumber")
        return Branch(emit("FSETP.NAN", a, b), is_nan, not is_nan)
    if relation.endswith("u"):
        return Branch(emit(f"FSETP.{_OPPOSITE[relation[:2]]}", a, b), False, True)
    return Branch(emit(f"FSETP.{relation.upper()}", a, b))


def bit_set(emit: Emitter, x: Word, bit: int) -> Condition:
    masked = emit("LOP.AND", x, word(1 << bit))
    return (
        masked != ZERO if isinstance(masked, Immediate) else Branch(emit("ISETP.NE", masked, ZERO))
    )
