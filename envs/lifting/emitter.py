"""Collects instructions on 32-bit words, without repeats and without those that change nothing."""

from collections.abc import Sequence

from ...grammar import TABLE, Immediate
from ...grammar.allocation import Step
from ..symbolic.values import Unsupported

MAX_LIFTED = 256
_MOST_STEPS = 16 * MAX_LIFTED  # before the dead ones are dropped
_ROWS = {row.name: row for row in TABLE}
ALL = 0xFFFFFFFF

Word = int | Immediate  # the number of a value, or a constant
ZERO = Immediate(0)


class TooLong(Unsupported):
    def __init__(self) -> None:
        super().__init__(f"it is longer than {MAX_LIFTED} instructions")


def word(number: int) -> Immediate:
    return Immediate(number & ALL)


class Emitter:
    def __init__(self, used_bits: Sequence[int]) -> None:
        """`used_bits` has the bits that can be 1 in each input."""
        self.inputs, self._used = len(used_bits), list(used_bits)
        self._steps: dict[Step, int] = {}

    def used_bits(self, x: Word) -> int:
        return x.bits if isinstance(x, Immediate) else self._used[x]

    def operands_of(self, x: Word, name: str) -> tuple[Word, ...]:
        """None unless that instruction made it."""
        step = (
            list(self._steps)[x - self.inputs] if isinstance(x, int) and x >= self.inputs else None
        )
        return step.operands if step and step.instruction.name == name else ()

    def __call__(self, name: str, *operands: Word) -> Word:
        if name in ("IADD", "IMUL", "LOP.AND", "LOP.OR", "LOP.XOR"):
            operands = tuple(sorted(operands, key=lambda x: isinstance(x, Immediate)))
        if (simpler := self._simpler(name, *operands)) is not None:
            return simpler
        step = Step(_ROWS[name], operands)
        if step not in self._steps:
            if len(self._steps) > _MOST_STEPS:
                raise TooLong
            self._steps[step] = len(self._used)
            self._used.append(self._can_set(name, *operands))
        return self._steps[step]

    def _simpler(self, name: str, a: Word, b: Word = ZERO, c: Word = ZERO, *_: Word) -> Word | None:
        if name == "SEL" and a == b or name in ("IADD.X", "ISUB.X") and b == ZERO:
            return a if name == "SEL" else c
        if name == "IADD.X" and a == ZERO:
            return c
        if not isinstance(b, Immediate):
            return None
        if b == ZERO and name in ("IADD", "ISUB", "LOP.OR", "LOP.XOR", "SHL", "SHR.U32", "SHR.S32"):
            return a
        if (name, b.bits) == ("IMUL", 1) or name == "LOP.AND" and not self.used_bits(a) & ~b.bits:
            return a
        if name in ("SHL", "SHR.U32", "LOP.AND", "LOP.OR") and isinstance(a, Immediate):
            return word(self._can_set(name, a, b))
        is_zero = name.startswith("IMUL") and b == ZERO or not self._can_set(name, a, b, c)
        return ZERO if is_zero else None

    def _can_set(self, name: str, a: Word, b: Word = ZERO, *_: Word) -> int:
        x, y = self.used_bits(a), self.used_bits(b)
        if name in ("SHL", "SHR.U32") and isinstance(b, Immediate):
            return (x << min(y, 32) if name == "SHL" else x >> y) & ALL
        return (
            x & y if name == "LOP.AND" else x | y if name in ("LOP.OR", "LOP.XOR", "SEL") else ALL
        )

    def extended(self, x: Word, bits: int, signed: bool = False) -> Word:
        """The low bits of a word, with the rest set as for a signed or an unsigned number."""
        if bits == 32 or not signed or not self.used_bits(x) >> bits - 1 & 1:
            return self("LOP.AND", x, word((1 << bits) - 1))
        if bits in (8, 16):
            return self("PRMT", x, word(0x8880 if bits == 8 else 0x9910), ZERO)
        return self("SHR.S32", self("SHL", x, word(32 - bits)), word(32 - bits))

    def finished(self, results: Sequence[Word]) -> tuple[list[Step], list[int]]:
        """Only the steps that the results need, and at least one."""
        copies = not any(isinstance(x, int) and x >= self.inputs for x in results)
        numbers = [self("MOV", x) if copies or isinstance(x, Immediate) else x for x in results]
        needed = set(numbers)
        for step, value in reversed(self._steps.items()):
            needed.update(step.operands if value in needed else ())
        kept = [(step, value) for step, value in self._steps.items() if value in needed]
        names: dict[Word, int] = {at: at for at in range(self.inputs)}
        names |= {value: at for at, (_, value) in enumerate(kept, self.inputs)}
        steps = [Step(x.instruction, tuple(names.get(y, y) for y in x.operands)) for x, _ in kept]
        return steps, [names[x] for x in numbers]
