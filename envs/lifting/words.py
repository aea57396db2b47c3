"""Computes each `Value` in 32-bit words. Above a value's own bits there may be anything."""

from collections.abc import Callable, Sequence

from ...grammar import Immediate
from ..symbolic.contraction import contracted
from ..symbolic.values import Unsupported, Value, binary, made, resized, walk
from .calls import as_single, call
from .conditions import Branch, Chooser, Condition, bit_set, floats_compared, integers_compared
from .emitter import ALL, ZERO, Emitter, TooLong, Word, word
from .long_integers import Words, bits_from, product, shifted, summed
from .tables import looked_up

_LOGIC = {"and": "LOP.AND", "or": "LOP.OR", "xor": "LOP.XOR"}
_SINGLE = {"udiv": "IDIV.U32", "urem": "IREM.U32", "sdiv": "IDIV", "srem": "IREM"}
_SINGLE |= {"umin": "IMIN.U32", "umax": "IMAX.U32", "smin": "IMIN", "smax": "IMAX"}


def _count(value: Value) -> int:
    return -(-value.bits // 32)


def _is_undefined(value: Value) -> bool:
    return value.op == "undefined"


class Translator:
    """With `nearly`, doubles become floats, and other roundings may stand in for missing ones."""

    def __init__(self, inputs: Sequence[Value], nearly: bool, fuses: bool) -> None:
        self._fuses = fuses
        self.emit, self._nearly = Emitter([ALL & ~x.facts.zeros for x in inputs]), nearly
        self._choose = Chooser(self.emit)
        self._words: dict[Value, Words | Unsupported] = {x: [at] for at, x in enumerate(inputs)}
        self._conditions: dict[Value, Condition] = {}
        self._doubles = set[Value]()  # those whose one word is the nearest float
        self.contracts = False  # whether it fused a product that ptxas may leave alone

    def results(self, outputs: Sequence[Value]) -> list[Word]:
        for value in walk(outputs):  # In this order no recursion is deep.
            try:
                self._condition(value) if value.bits == 1 else self._of(value)
            except TooLong:
                raise
            except Unsupported as error:
                self._words[value] = error
        return [self._bits(x)[0] for x in outputs]

    def _of(self, value: Value) -> Words:
        if value not in self._words:
            self._words[value] = self._translated(value)
        if isinstance(found := self._words[value], Unsupported):
            raise found
        return found

    def _bits(self, value: Value) -> Words:
        found = self._of(value)
        if value in self._doubles:
            raise Unsupported("it works on the bits of a double")
        return found

    def _clean(self, value: Value, signed: bool = False) -> Words:
        """With the last word extended as the number is."""
        *low, top = self._bits(value)
        bits = value.bits - 32 * len(low)
        if isinstance(top, Immediate) and signed and top.bits >> bits - 1 & 1:
            return [*low, word(top.bits | -1 << bits)]
        return [*low, self.emit.extended(top, bits, signed and value.facts.ends(True)[0] < 0)]

    def _translated(self, value: Value) -> Words:
        facts = value.facts
        if value.op in ("constant", "undefined"):
            return [word(facts.ones >> at) for at in range(0, value.bits, 32)]
        if value.bits == 1:
            return [self._choose(self._condition(value), word(1), ZERO)]
        rule: Callable[[Value], Words] | None = getattr(self, f"_{value.op}", None)
        if value.op in _LOGIC | _SINGLE or value.op in ("shl", "ushr", "sshr"):
            other = self._single if value.op in _SINGLE else self._shift
            rule = self._logic if value.op in _LOGIC else other
        if rule is None:
            raise Unsupported(
                f"its result depends on {'an address' if value.op == 'address' else value.detail}"
            )
        unknown = facts.mask & ~(facts.zeros | facts.ones)
        return [
            x if unknown >> 32 * at & ALL else word(facts.ones >> 32 * at)
            for at, x in enumerate(rule(value))
        ]

    def _condition(self, value: Value) -> Condition:
        if isinstance(error := self._words.get(value), Unsupported):
            raise error
        if value not in self._conditions:
            self._conditions[value] = self._tested(value)
        return self._conditions[value]

    def _tested(self, value: Value) -> Condition:
        op, operands = value.op, value.operands
        if op in ("constant", "undefined"):
            return bool(value.number)
        if op in ("eq", "ult", "slt"):
            op, a, b = _narrowed(op, *operands)
            return integers_compared(self.emit, op, *(self._clean(x, op == "slt") for x in (a, b)))
        if op == "extract":
            return bit_set(
                self.emit, self._bits(operands[0])[value.detail // 32], value.detail % 32
            )
        if op == "call":
            mnemonic, words = self._demoted(value)
            return floats_compared(self.emit, mnemonic, words, self._nearly)
        a, b, *c = map(self._condition, operands) if op in (*_LOGIC, "select") else (None, None)
        if a is None or b is None:
            raise Unsupported(f"there is no rule for {op} on single bits")
        if op == "select":
            return Branch(a, b, c[0] or False)
        if op == "xor":
            return Branch(a, Branch(b, False, True), b)
        return Branch(a, b) if op == "and" else Branch(a, True, b)

    def _select(self, value: Value) -> Words:
        condition, yes, no = value.operands
        by_zero = no.op in _SINGLE and condition is binary("eq", no.operands[1], 0)
        if by_zero and yes.number == ALL and no.op[1:] in ("div", "rem"):  # as the instruction does
            yes = no
        sides = [x for x in (yes, no) if not _is_undefined(x)] or [yes]
        words = [self._of(x) for x in sides]
        if self._doubles.intersection(sides):
            self._doubles.add(value)
            words = [[self._float(x)] for x in sides]
        test = self._condition(condition)
        return [self._choose(test, x, y) for x, y in zip(words[0], words[-1], strict=True)]

    def _logic(self, value: Value) -> Words:
        pairs = zip(*map(self._bits, value.operands), strict=True)
        return [self.emit(_LOGIC[value.op], *pair) for pair in pairs]

    def _add(self, value: Value) -> Words:
        a, b = value.operands
        for x, y in ((a, b), (b, a)):
            if x.op != "mul":
                continue
            terms = *x.operands, y
            if value.bits <= 32:
                return [self.emit("IMAD", *(self._bits(term)[0] for term in terms))]
            if value.bits == 64 and all(term.facts.fits(32, False) for term in terms):
                words = [self._bits(term)[0] for term in terms]
                return [self.emit(f"IMAD.WIDE.{half}", *words) for half in ("LO", "HI")]
        return summed(self.emit, self._bits(a), self._bits(b))

    def _sub(self, value: Value) -> Words:
        return summed(self.emit, *map(self._bits, value.operands), subtract=True)

    def _mul(self, value: Value) -> Words:
        a, b = map(self._bits, value.operands)
        fit = [all(x.facts.fits(32, signed) for x in value.operands) for signed in (False, True)]
        if len(a) == 2 and fit == [False, True]:
            return [self.emit(name, a[0], b[0]) for name in ("IMUL", "IMUL.HI")]
        return product(self.emit, a, b)

    def _single(self, value: Value) -> Words:
        """Quotients, remainders and extremes, whose instructions take one word."""
        (a, b), signed = value.operands, value.op[0] == "s"
        if value.bits <= 32:
            return [
                self.emit(_SINGLE[value.op], self._clean(a, signed)[0], self._clean(b, signed)[0])
            ]
        if value.op[1:] in ("min", "max"):
            less = binary(value.op[0] + "lt", a, b)
            return self._of(
                made("select", value.bits, [less, *((a, b) if "min" in value.op else (b, a))])
            )
        if not all(x.facts.fits(32 - signed, signed) for x in (a, b)):
            raise Unsupported("the language has no instruction for a quotient of 64 bits")
        narrow = binary(value.op, resized(a, 32), resized(b, 32))
        return self._of(resized(narrow, value.bits, signed))

    def _shift(self, value: Value) -> Words:
        (a, count), signed = value.operands, value.op == "sshr"
        words = self._bits(a) if value.op == "shl" else self._clean(a, signed)
        if count.number is None:
            if len(words) > 2:
                raise Unsupported(f"the language has no shift of {value.bits} bits")
            count = count if count.facts.fits(32, False) else binary("umin", count, 64)
            return shifted(self.emit, value.op, words, self._clean(count)[0])
        places = min(count.number, 32 * len(words) - signed) * (-1 if value.op == "shl" else 1)
        fill = self.emit("SHR.S32", words[-1], word(31)) if signed else ZERO
        return [bits_from(self.emit, words, 32 * at + places, fill) for at in range(len(words))]

    def _extract(self, value: Value) -> Words:
        words = self._bits(value.operands[0])[: -(-(value.detail + value.bits) // 32)]
        return [bits_from(self.emit, words, 32 * at + value.detail) for at in range(_count(value))]

    def _sext(self, value: Value) -> Words:
        words = self._clean(value.operands[0], signed=True)
        return words + [self.emit("SHR.S32", words[-1], word(31))] * (_count(value) - len(words))

    def _concat(self, value: Value) -> Words:
        low, high = value.operands
        if (low.bits, high.bits) == (16, 16) and high.number != 0:
            return [self._pair(low, high)]
        lower, upper = self._clean(low) + [ZERO] * _count(high), self._bits(high)
        moved = (bits_from(self.emit, upper, 32 * at - low.bits) for at in range(_count(value)))
        return [self.emit("LOP.OR", *pair) for pair in zip(lower, moved, strict=False)]

    def _pair(self, low: Value, high: Value) -> Word:
        (a, first), (b, second) = map(self._half, (low, high))
        for name in ("F2FP.F16", "F2FP.BF16") * (not first and not second):
            x, y = (self.emit.operands_of(v, name) for v in (a, b))
            if x and y:  # Each is the low half of a conversion that has room for both.
                return self.emit(name, y[1], x[1])
        return self.emit("PRMT", a, word(0x5410 + 0x22 * first + 0x2200 * second), b)

    def _half(self, value: Value) -> tuple[Word, int]:
        """A word that holds a value of 16 bits, and in which half."""
        if value.op == "extract" and value.detail % 16 == 0:
            return self._bits(value.operands[0])[value.detail // 32], value.detail // 16 % 2
        return self._bits(value)[0], 0

    def _table(self, value: Value) -> Words:
        return looked_up(self.emit, self._clean(value.operands[0])[0], value.detail, value.bits)

    def _float(self, value: Value) -> Word:
        """A double, as the nearest float."""
        if value.number is None and (self._of(value) and value not in self._doubles):
            raise Unsupported("it makes a double from its bits")
        return self._of(value)[0] if value.number is None else as_single(value.number)

    def _demoted(self, value: Value) -> tuple[str, list[Word]]:
        mnemonic = value.detail
        if ".f64" in mnemonic and not self._nearly:
            raise Unsupported("it computes in double, and floats would not give the same bits")
        if "64" in mnemonic.replace(".f64", ""):
            raise Unsupported(f"the language has no instruction for {mnemonic}")
        words = [self._float(x) if x.bits == 64 else self._bits(x)[0] for x in value.operands]
        return mnemonic.replace(".f64", ".f32"), words

    def _call(self, value: Value) -> Words:
        if value.detail == "cvt.f32.f16":
            x, high = self._half(value.operands[0])
            return [self.emit("F2F.F32.F16" + ".HI" * high, x)]
        if self._fuses and (fused := contracted(value)):
            self.contracts = True
            self._doubles.update([value] * (value.bits == 64))
            return self._of(fused[0])
        mnemonic, words = self._demoted(value)
        if value.bits == 64:
            self._doubles.add(value)
        return [call(self.emit, mnemonic, words, self._nearly)]


def _narrowed(op: str, a: Value, b: Value) -> tuple[str, Value, Value]:
    """The same comparison, in as few words as the ranges allow."""
    ends = [end for x in (a, b) for end in x.facts.ends(op != "ult")]
    for bits in (x for x in (32, 64) if x < a.bits):
        for name, least in (("ult", 0), ("slt", -(1 << bits - 1))):
            if least <= min(ends) and max(ends) < least + (1 << bits):
                return "eq" if op == "eq" else name, resized(a, bits), resized(b, bits)
    return op, a, b
