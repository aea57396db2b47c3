"""PTX being written: its lines, its registers, and the values of subscripts and guards."""

import math
import struct
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ..table import OLDEST_ARCH
from .checks import block_size, largest
from .declared import WIDTHS
from .numbers import Numbers, Resizing, reaching_sizes
from .opcodes import OPCODES
from .program import ONCHIP, Affine, Kernel, Loop, Place, Statement
from .routines import Placement

ONCHIP_START = "onchip"
KINDS = {32: "t", 64: "a", 1: "p"}  # of new registers, by their width


@dataclass
class Scope:
    counts: dict[str, int] = field(default_factory=dict)  # of the indices that are in registers
    fixed: dict[str, int] = field(default_factory=dict)  # the values of the unrolled ones
    computed: dict[object, str] = field(default_factory=dict)
    predicate: str = ""
    threads: tuple[Loop, ...] = ()  # the loops that number the block's threads

    def within(self, counts: Mapping[str, int], predicate: str = "") -> "Scope":
        counts, predicate = {**self.counts, **counts}, predicate or self.predicate
        return Scope(counts, self.fixed, dict(self.computed), predicate, self.threads)

    def at(self, index: str, value: int) -> "Scope":
        return Scope(
            self.counts, self.fixed | {index: value}, self.computed, self.predicate, self.threads
        )


class Writer:
    def __init__(
        self,
        kernel: Kernel,
        sizes: Mapping[str, int],
        arch: int | None,
        at: Placement,
        resizing: Resizing | None = None,
    ) -> None:
        self.at, self.resizing, self.numbers = at, resizing, Numbers(bool(resizing), at.numbers)
        self.growing = reaching_sizes(kernel) if resizing else set[str]()
        self.kernel, self.sizes, self.threads = kernel, sizes, block_size(kernel, sizes)
        self.lines: list[str] = []
        self.made = dict.fromkeys("tapl", 0)  # words, 64-bit values, predicates and labels
        self.shared: dict[str, int] = {}  # each array's bytes
        self.needed_arch, self._arch = OLDEST_ARCH, arch or math.inf
        self._registers: dict[tuple[object, ...], str] = {}
        self.writes = Counter[str]()  # of each register so far
        self._writers = Counter(x.written.name for x in kernel.statements if x.written)
        self._onchip = {x.name: x.start for x in kernel.arrays if x.space == ONCHIP}

    def new(self, kind: str, instruction: str = "", *operands: object) -> str:
        name, self.made[kind] = f"%{kind}_{self.made[kind]}", self.made[kind] + 1
        if instruction:
            self.lines.append(f"{instruction} {', '.join(map(str, (name, *operands)))};")
        return name

    def has_arch(self, arch: int) -> bool:
        return self._arch >= arch

    def instruction(self, opcode: str, *operands: str, guard: str = "") -> str:
        """Returns its result's register, which comes first."""
        row = OPCODES[opcode]
        if row.arch > self._arch and row.older_ptx:
            text = row.older_ptx
        else:
            text, self.needed_arch = row.ptx, max(self.needed_arch, row.arch)
        for placeholder, name in zip("dabc", operands, strict=False):
            text = text.replace(f"${placeholder}", name)
        parts = (f"{guard}{part.strip()};" for part in text.split(";") if part.strip())
        self.lines += parts if guard else [text]
        return operands[0]

    def quotient(
        self, result: str, number: str, divisor: int, grows: bool, place: Hashable = None
    ) -> str:
        """Of a number that is not negative. If that `grows`, any divisor gives the same lines."""
        factor, shift = reciprocal(divisor, 32)
        if grows:
            factor = self.numbers.operand(factor, place and (place, "factor"))
            shift = self.numbers.operand(shift, place and (place, "shift"))
        if grows or divisor.bit_count() > 1:
            number = self.new("t", "mul.hi.u32", number, factor)
        else:
            shift = divisor.bit_length() - 1
        self.lines.append(f"shr.u32 {result}, {number}, {shift};")
        return result

    def decode(self, number: str, loops: list[Loop]) -> dict[str, int]:
        """Sets the loops' indices from one number, the innermost fastest."""
        for loop in reversed(loops):
            if loop is loops[0] and self.kernel.arrays:  # No thread lies beyond its count.
                self.lines.append(f"mov.u32 %{loop.index}, {number};")
                break
            whole, count = number, loop.count(self.sizes)
            if loop.index in self.growing and count > 1:
                number = self.quotient(self.new("t"), whole, count, grows=True)
                back = self.numbers.operand(-count)
                self.lines.append(f"mad.lo.s32 %{loop.index}, {number}, {back}, {whole};")
            elif count.bit_count() == 1:  # ptxas would divide even by a power of two.
                self.lines.append(f"and.b32 %{loop.index}, {whole}, {count - 1};")
                number = self.new("t", "shr.u32", whole, count.bit_length() - 1)
            elif self.kernel.arrays:
                factor, shift = reciprocal(count, 32)
                number = self.new("t", "shr.u32", self.new("t", "mul.hi.u32", whole, factor), shift)
                self.lines.append(f"mad.lo.s32 %{loop.index}, {number}, {-count}, {whole};")
            else:
                self.lines.append(f"rem.u32 %{loop.index}, {whole}, {count};")
                number = self.new("t", "div.u32", whole, count)
        return {loop.index: loop.count(self.sizes) for loop in loops}

    def register(self, operand: Place | Affine | float | str, scope: Scope, type: str = "f") -> str:
        """Of an operand. A register is made when it is first named, with the type's width."""
        kind = KINDS[WIDTHS[type]]
        if not isinstance(operand, Place):
            assert not isinstance(operand, Affine | str)
            if type == "p":
                return self.new("p", "setp.ne.u32", int(operand), 0)
            return self.new(kind, f"mov.b{WIDTHS[type]}", hex(_bits(operand, type)))
        key = (operand.name, *(x.at(scope.fixed) for x in operand.subscripts))
        if key not in self._registers:
            self._registers[key] = self.new(kind)
        return self._registers[key]

    def value(self, affine: Affine, scope: Scope, wide: bool = False) -> str:
        """Without its constant. The name of an array on the chip stands for its address."""
        indices = tuple(x for x in affine.terms if x[0].partition("*")[0] in scope.counts)
        if (indices, wide) not in scope.computed:
            total = self.new("a", "mov.u64", 0) if wide else self.new("t", "mov.u32", 0)
            for name, factor in indices:
                total = self._added(total, f"%{name}", factor, wide)
            scope.computed[indices, wide] = total
        total = scope.computed[indices, wide]
        for name, factor in affine.terms:
            if name in self._onchip:
                start = self.new("t", "mov.u32", ONCHIP_START)
                start = self.new("t", "add.u32", start, self._onchip[name])
                total = self._added(total, start, factor, wide)
            elif name.startswith("%"):
                total = self._added(total, name, factor, wide)
            elif (name, factor) not in indices:
                own, times, number = name.partition("*")
                term = self.register(Place.of_term(own), scope) + times + number
                total = self._added(total, term, factor, wide)
        return total

    def is_on_chip(self, affine: Affine) -> bool:
        """Whether it is an address in shared memory."""
        return any(name in self._onchip for name, _ in affine.terms)

    def resized(
        self, affine: Affine, scope: Scope, place: Hashable, least_offset: float = 2
    ) -> Affine:
        """The sum for this round of the unrolled loops, with its factors taken from the parameter.

        A term may then be such a number, or a name times one, as in "I0*%number_3". The constant
        and the unrolled indices' factors stay immediates if they are below `least_offset`.
        """
        terms, constant = [], 0
        counts_back = any(factor < 0 for _, factor in affine.terms)  # from a size, however small
        for name, factor in (*affine.terms, ("", affine.constant)):
            count = scope.fixed.get(name) if name else 1
            least = 2 if count is None else 1 if counts_back and not name else least_offset
            is_size = least <= abs(factor) < 2**31
            number = self.numbers.operand(factor, (place, name)) if is_size else ""
            if not number.startswith("%"):
                terms += [(name, factor)] if count is None else []
                constant += factor * (count or 0)
            elif count is None:
                terms.append((f"{name}*{number}", 1))
            elif count:
                terms.append((number, count))
        return Affine(tuple(terms), constant)

    def version(self, affine: Affine, scope: Scope) -> object:
        """Equal for two uses only if the sum's registers cannot have changed between them."""
        registers = affine.registers if self.kernel.arrays else ()
        if any(self._writers[x.name] > 1 for x in registers):
            return object()
        return tuple((self.register(x, scope), self.writes[x.name]) for x in registers)

    def _added(self, total: str, term: str, factor: int, wide: bool) -> str:
        """The term is a register, or a product of two."""
        operands = [self.in_width(register, wide) for register in term.split("*")]
        kind, bits = ("a", 64) if wide else ("t", 32)
        return self.new(kind, f"mad.lo.u{bits}", *[*operands, factor % 2**bits][:2], total)

    def in_width(self, register: str, wide: bool) -> str:
        if register.startswith("%a_") == wide:
            return register
        return self.new(*(("a", "cvt.s64.s32") if wide else ("t", "cvt.u32.u64")), register)

    def below(self, value: str, limit: int, also: str) -> str:
        return self.new(
            "p", f"setp.lt{'.and' * bool(also)}.s32", value, limit, *[also] * bool(also)
        )

    def open_guards(self, statement: Statement, scope: Scope) -> list[tuple[Affine, int]]:
        guards = (
            (x.given(scope.fixed).given(self.sizes), limit.given(self.sizes).constant)
            for x, limit in statement.guards
        )
        return [(value, limit) for value, limit in guards if largest(value, scope.counts) >= limit]

    def predicate(self, statement: Statement, scope: Scope) -> str:
        """The register that says whether the statement runs, or "" if it always does."""
        if statement.predicate:
            return self.register(statement.predicate, scope, "p")
        predicate = scope.predicate
        for value, limit in self.open_guards(statement, scope):
            if (key := (value, limit, predicate)) not in scope.computed:
                scope.computed[key] = self.below(
                    self.value(value, scope), limit - value.constant, predicate
                )
            predicate = scope.computed[key]
        return predicate

    def guard(self, statement: Statement, scope: Scope) -> str:
        predicate = self.predicate(statement, scope)
        return f"@{predicate} " * bool(predicate)


def reciprocal(divisor: int, bits: int) -> tuple[int, int]:
    """A factor and a shift of its product's high word, which divide all that lacks the sign bit.

    The assembler does not do this by itself (Granlund and Montgomery, 1994).
    """
    shift = (divisor - 1).bit_length() - 1
    return -(-(1 << bits + shift) // divisor), shift


def _bits(number: float, type: str) -> int:
    if type in "il":
        return int(number) % (1 << WIDTHS[type])
    if type == "f" and abs(number) >= 3.4028235677973366e38:
        number = math.copysign(math.inf, number)
    return int.from_bytes(struct.pack(f">{type}", number))
