"""Programs in the SASS-like language, and how they print."""

from dataclasses import dataclass, field

from .immediates import immediate_text
from .table import OLDEST_ARCH, Instruction


class SassError(ValueError):
    """A program that cannot be used. `line` and `column` count from 1."""

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        place = f"line {line}" + f", column {column}" * bool(column) + ": " if line else ""
        super().__init__(place + message)
        self.line, self.column = line, column


@dataclass(frozen=True)
class Register:
    """A 32-bit register."""

    index: int

    def __str__(self) -> str:
        return f"R{self.index}"


@dataclass(frozen=True)
class Predicate:
    """A predicate register, or its negation."""

    index: int | None  # None for PT, which is always true
    negated: bool = False

    def __str__(self) -> str:
        return "!" * self.negated + f"P{'T' if self.index is None else self.index}"


@dataclass(frozen=True)
class Immediate:
    """A constant operand."""

    bits: int  # RZ is the immediate 0


Source = Register | Predicate | Immediate


@dataclass(frozen=True)
class Statement:
    """One instruction with its operands, and perhaps a guard."""

    instruction: Instruction
    result: Register | Predicate
    sources: tuple[Source, ...]
    guard: Predicate | None = None
    line: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        sources = (
            immediate_text(source.bits, kind) if isinstance(source, Immediate) else str(source)
            for source, kind in zip(self.sources, self.instruction.sources, strict=True)
        )
        guard = f"@{self.guard} " if self.guard else ""
        return f"{guard}{self.instruction.name} {self.result}, {', '.join(sources)};"


@dataclass(frozen=True)
class Program:
    """Statements, and the registers that hold the results."""

    statements: tuple[Statement, ...]
    results: tuple[Register, ...] = ()  # empty when the program has no RET

    def __len__(self) -> int:
        return len(self.statements)

    def __str__(self) -> str:
        ending = [f"RET {', '.join(map(str, self.results))};"] * bool(self.results)
        return "".join(f"{line}\n" for line in (*self.statements, *ending))

    @property
    def cost(self) -> float:
        """The table's estimate, in cycles a warp."""
        return sum(statement.instruction.cost for statement in self.statements)

    @property
    def arch(self) -> int:
        return max((x.instruction.arch for x in self.statements), default=OLDEST_ARCH)

    def outputs(self, count: int) -> tuple[Register, ...]:
        """The registers that RET names, or else the last ones written, in that order."""
        written = [x.result for x in reversed(self.statements) if isinstance(x.result, Register)]
        results = self.results or tuple(dict.fromkeys(written))[:count][::-1]
        if len(results) != count:
            raise SassError(f"the program gives {len(results)} results, and {count} are needed")
        return results
