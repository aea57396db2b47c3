"""What an operation's result is known to be for all inputs: some of its bits, and its range.

The rules are exact for constants, so they also do all constant folding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Facts(NamedTuple):
    """Modulo 2^bits the value lies from `low` to `high`, which may be negative or too large."""

    bits: int
    low: int
    high: int
    zeros: int = 0  # the bits that are known to be 0
    ones: int = 0

    @classmethod
    def of_bits(cls, bits: int, zeros: int = 0, ones: int = 0) -> "Facts":
        return cls(bits, 0, (1 << bits) - 1, zeros, ones)

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    @property
    def is_constant(self) -> bool:
        return self.low == self.high

    @property
    def trailing_zeros(self) -> int:
        return _trailing_ones(self.zeros)

    @property
    def known_low_bits(self) -> int:
        return _trailing_ones(self.zeros | self.ones)

    def ends(self, signed: bool = False) -> tuple[int, int]:
        """The least and the greatest value, read as signed or as unsigned."""
        least = -(1 << self.bits - 1) * signed
        turns = self.low - least >> self.bits
        if self.high - least >> self.bits != turns:
            return least, least + self.mask
        return self.low - (turns << self.bits), self.high - (turns << self.bits)

    def fits(self, bits: int, signed: bool) -> bool:
        low, high = self.ends(signed)
        return -(1 << bits - 1) * signed <= low and high < 1 << bits - signed

    def refined(self) -> "Facts":
        """With the bits that the range implies, and the range that the bits imply."""
        mask, (low, high) = self.mask, self.ends()
        zeros, ones = self.zeros & mask, self.ones & mask
        low, high = max(low, ones), min(high, mask ^ zeros)
        shared = mask & -1 << (low ^ high).bit_length()
        zeros, ones = zeros | shared & ~low, ones | shared & low
        if self.high - self.low < high - low:  # It wraps around, as a small signed number does.
            low, high = self.low, self.high
        return Facts(self.bits, low, high, zeros, ones)


def _trailing_ones(word: int) -> int:
    return (~word & word + 1).bit_length() - 1


def _low_bits(result: int, *operands: Facts) -> tuple[int, int]:
    """A sum or a product is known as far up as all its operands are."""
    known = (1 << min(x.known_low_bits for x in operands)) - 1
    return ~result & known, result & known


def _narrowest(*ranges: tuple[int, int]) -> tuple[int, int]:
    return min(ranges, key=lambda ends: ends[1] - ends[0])


def _product(bits: int, a: Facts, b: Facts) -> Facts:
    corners = [[x * y for x in a.ends(s) for y in b.ends(s)] for s in (False, True)]
    zeros, ones = _low_bits(a.ones * b.ones, a, b)
    zeros |= (1 << a.trailing_zeros + b.trailing_zeros) - 1
    return Facts(bits, *_narrowest(*((min(x), max(x)) for x in corners)), zeros, ones)


def _division(signed: bool, remainder: bool) -> Callable[..., Facts]:
    def rule(bits: int, a: Facts, b: Facts) -> Facts:
        (a0, a1), (b0, b1) = a.ends(signed), b.ends(signed)
        if a.is_constant and b.is_constant and b0:
            quotient = abs(a0) // abs(b0) * (1 if (a0 < 0) == (b0 < 0) else -1)
            return Facts(bits, *[a0 - quotient * b0 if remainder else quotient] * 2)
        if a0 < 0 or b0 <= 0:
            return Facts.of_bits(bits)
        return Facts(bits, 0, min(a1, b1 - 1)) if remainder else Facts(bits, a0 // b1, a1 // b0)

    return rule


def _left(bits: int, a: Facts, count: Facts) -> Facts:
    least = min(count.ends()[0], bits)
    if not count.is_constant:
        return Facts.of_bits(bits, (1 << least + a.trailing_zeros) - 1)
    return Facts(bits, a.low << least, a.high << least, ~(~a.zeros << least), a.ones << least)


def _right(signed: bool) -> Callable[..., Facts]:
    def rule(bits: int, a: Facts, count: Facts) -> Facts:
        counts = [min(x, bits) for x in count.ends()]
        corners = [x >> y for x in a.ends(signed) for y in counts]
        kept = (a.mask >> counts[0]) * count.is_constant
        zeros, ones = (x >> counts[0] & kept for x in (a.zeros, a.ones))
        return Facts(bits, min(corners), max(corners), zeros, ones)

    return rule


def _extreme(choose: Callable[[int, int], int], signed: bool) -> Callable[..., Facts]:
    return lambda bits, a, b: Facts(bits, *map(choose, a.ends(signed), b.ends(signed)))


def _less(signed: bool) -> Callable[..., Facts]:
    def rule(_: int, a: Facts, b: Facts) -> Facts:
        (a0, a1), (b0, b1) = a.ends(signed), b.ends(signed)
        return Facts(1, int(a1 < b0), int(a0 < b1))

    return rule


def _equal(_: int, a: Facts, b: Facts) -> Facts:
    views = [(a.ends(signed), b.ends(signed)) for signed in (False, True)]
    apart = (
        a.zeros & b.ones or a.ones & b.zeros or any(x[1] < y[0] or y[1] < x[0] for x, y in views)
    )
    return Facts(1, int(not apart and a.is_constant and b.is_constant), int(not apart))


def _either(bits: int, _: Facts, a: Facts, b: Facts) -> Facts:
    hulls = [(*a.ends(signed), *b.ends(signed)) for signed in (False, True)]
    ends = _narrowest(*((min(x), max(x)) for x in hulls))
    return Facts(bits, *ends, a.zeros & b.zeros, a.ones & b.ones)


def _joined(bits: int, low: Facts, high: Facts) -> Facts:
    ends = [x + (y << low.bits) for x, y in zip(low.ends(), high.ends(), strict=True)]
    zeros, ones = low.zeros | high.zeros << low.bits, low.ones | high.ones << low.bits
    return Facts(bits, ends[0], ends[1], zeros, ones)


def _both(bits: int, a: Facts, b: Facts) -> Facts:
    return Facts(bits, 0, min(a.ends()[1], b.ends()[1]), a.zeros | b.zeros, a.ones & b.ones)


def _differing(bits: int, a: Facts, b: Facts) -> Facts:
    zeros = a.zeros & b.zeros | a.ones & b.ones
    return Facts.of_bits(bits, zeros, a.zeros & b.ones | a.ones & b.zeros)


_RULES: dict[str, Callable[..., Facts]] = {
    "add": lambda n, a, b: Facts(
        n, a.low + b.low, a.high + b.high, *_low_bits(a.ones + b.ones, a, b)
    ),
    "sub": lambda n, a, b: Facts(
        n, a.low - b.high, a.high - b.low, *_low_bits(a.ones - b.ones, a, b)
    ),
    "mul": _product,
    "and": _both,
    "or": lambda n, a, b: Facts.of_bits(n, a.zeros & b.zeros, a.ones | b.ones),
    "xor": _differing,
    "shl": _left,
    "eq": _equal,
    "select": _either,
    "concat": _joined,
    "sext": lambda n, a: Facts(n, *a.ends(signed=True))._replace(zeros=a.zeros, ones=a.ones),
}
for _letter, _signed in (("u", False), ("s", True)):
    _RULES |= {
        f"{_letter}div": _division(_signed, remainder=False),
        f"{_letter}rem": _division(_signed, remainder=True),
        f"{_letter}shr": _right(_signed),
        f"{_letter}min": _extreme(min, _signed),
        f"{_letter}max": _extreme(max, _signed),
        f"{_letter}lt": _less(_signed),
    }


def facts_of(op: str, bits: int, operands: list[Facts], detail: Any) -> Facts:
    if op in _RULES:
        found = _RULES[op](bits, *operands)
    elif op == "extract":
        (a,) = operands
        found = Facts(bits, a.low >> detail, a.high >> detail, a.zeros >> detail, a.ones >> detail)
    elif op == "table":
        found = Facts(bits, min(detail), max(detail))
    elif op == "call" and detail in ("popc.b32", "clz.b32"):
        found = Facts(bits, 0, 32)
    else:
        found = Facts.of_bits(bits)
    return found.refined()
