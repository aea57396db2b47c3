"""What an instruction's handler works with: its modifiers, its operands and the running warp."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ....grammar.ptx.syntax import TYPE_BITS, Number, PtxError
from ..ir import I32, I64, Value, integer
from ..native.context import Context
from .registers import RegisterFile
from .specials import special_register
from .steps import (
    FRAME,
    SINK,
    FlatKernel,
    Memory,
    Operand,
    Register,
    Several,
    Special,
    Step,
    Symbol,
)
from .strides import Strides
from .variables import literal_bits

HANDLERS: dict[str, Callable[["Op"], None]] = {}


def handles(*opcodes: str) -> Callable[[Callable[["Op"], None]], Callable[["Op"], None]]:
    """Registers a handler. A name such as `add.float` serves an opcode on floating types."""

    def register(handler: Callable[["Op"], None]) -> Callable[["Op"], None]:
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


@dataclass
class Running:
    """The state of a kernel's compilation that handlers share."""

    context: Context
    kernel: FlatKernel
    registers: RegisterFile
    parameter_bytes: int
    mask: Value  # the lanes that run the present piece
    addresses: Value  # scratch space for the general path of a memory access
    data: Value
    strides: Strides
    sites: int = 0
    shared_grain: int = 4  # bytes, or 1 if an access to shared memory may be narrower
    members_apart: bool = False  # whether the members of a collective may have arrived apart
    remembered: dict[Any, Any] = field(default_factory=dict)  # values valid in this piece


class Op:
    """A handler must use up every modifier, so that none is passed over in silence."""

    def __init__(self, running: Running, step: Step) -> None:
        self.running, self.step, self.operands = running, step, step.operands
        self.c, self.b, self.opcode = running.context, running.context.b, step.opcode
        self.modifiers = list(step.modifiers)
        self.guard = self.read(step.guard, "pred") if step.guard else None

    def error(self, cause: str) -> PtxError:
        return self.step.error(cause)

    def finish(self) -> None:
        if self.modifiers:
            raise self.error(f"the CPU device does not support .{self.modifiers[0]} here")

    @property
    def lanes(self) -> Value:
        """The lanes in which the instruction takes effect."""
        mask = self.running.mask
        return mask if self.guard is None else mask & self.guard.to_mask()

    def pick(self, *choices: str) -> str:
        """Uses up the first modifier that is one of the choices. Returns "" if there is none."""
        word = next((word for word in self.modifiers if word in choices), "")
        if word:
            self.modifiers.remove(word)
        return word

    def has(self, modifier: str) -> bool:
        return bool(self.pick(modifier))

    def need(self, *choices: str) -> str:
        if word := self.pick(*choices):
            return word
        raise self.error(f"expected one of {', '.join('.' + choice for choice in choices)}")

    def expect(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            wanted = " or ".join(map(str, counts))
            raise self.error(f"takes {wanted} operands, not {len(self.operands)}")

    def sources(self, *types: str) -> list[Value]:
        """Reads all operands after the result."""
        self.expect(1 + len(types))
        return [self.read(x, type_) for x, type_ in zip(self.operands[1:], types, strict=True)]

    def read(self, operand: Operand, type_: str, wider: bool = False) -> Value:
        """`f32` and `f64` come as floats, and all else as integers.

        With `wider`, a larger register gives its low bits, as `st` and `cvt` allow.
        """
        bits = TYPE_BITS[type_]
        if isinstance(operand, Register):
            self._check_width(operand, bits, wider)
            value = self.running.registers.read(operand)
            value = ~value if operand.negated else value
        elif isinstance(operand, Number):
            number = int(operand.value != 0) if bits == 1 else literal_bits(operand, type_)
            if number is None:
                raise self.error(f"{operand.value} is not a .{type_} constant")
            value = self.b.constant(integer(bits), number)
        elif isinstance(operand, Symbol) and bits >= 32:
            value = self.address_of(operand)
        elif isinstance(operand, Memory) and operand.base and bits > 1:  # `%r+4` or `table[1]`
            value = self.read(operand.base, f"b{bits}") + operand.offset
        elif isinstance(operand, Special):
            value = special_register(self.c, operand.name)
            if value is None:
                raise self.error(f"{operand.name} is not declared, or not supported")
        else:
            raise self.error("expected a register or a constant")
        if value.type.bits != bits:
            value = value.as_int().resize(bits)
        return value.as_float() if type_ in ("f32", "f64") else value.as_int()

    def address_of(self, symbol: Symbol) -> Value:
        kernel, offset = self.running.kernel, symbol.offset
        if symbol.space in ("global", "param"):
            return (
                self.c.launch["data" if symbol.space == "global" else "parameters"].as_int()
                + offset
            )
        if symbol.space == "local":
            return self.running.registers.read(FRAME) + offset
        start = {"dynamic": kernel.static_shared_bytes, "frame size": kernel.frame_bytes}
        return self.b.constant(
            I64 if symbol.space == "function" else I32, start.get(symbol.space, 0) + offset
        )

    def items(self, operand: Operand, count: int) -> tuple[Operand, ...]:
        items = (
            operand.items if isinstance(operand, Several) and operand.kind == "{" else (operand,)
        )
        if len(items) != count:
            raise self.error(f"expected a vector of {count}, found {len(items)}")
        return items

    def result(self, value: Value, second: Value | None = None) -> None:
        """Writes the first operand. `second` goes behind the bar of `a|b`, if there is one."""
        target = self.operands[0]
        if second is not None and isinstance(target, Several) and target.kind == "|":
            self.write(target.items[1], second)
            target = target.items[0]
        self.write(target, value)

    def write(self, operand: Operand, value: Value, extend: str = "") -> None:
        """`extend` names the value's type, where a larger register is allowed."""
        if operand == SINK:
            return
        if not isinstance(operand, Register) or operand.negated:
            name = operand.name if isinstance(operand, Special) else "its result"
            raise self.error(f"{name} is not a declared register")
        self._check_width(operand, value.type.bits, bool(extend))
        if operand.bits != value.type.bits:
            value = value.as_int().resize(operand.bits, signed=extend[0] == "s")
        if self.guard is not None:
            old = self.running.registers.read(operand)
            value = self.guard.select(value.as_int(), old.as_int())
        self.running.registers.write(operand, value)

    def _check_width(self, register: Register, bits: int, wider: bool) -> None:
        name = register.name.partition(":")[2]
        if register.bits != bits and not (wider and register.bits > bits > 1):
            kinds = ["a predicate" if n == 1 else f"{n} bits" for n in (register.bits, bits)]
            raise self.error(f"{name} holds {kinds[0]}, and the instruction needs {kinds[1]}")
        if register.negated and bits != 1:
            raise self.error(f"only a predicate can be negated, and {name} is none")
