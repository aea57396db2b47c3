"""Lays out a module's global and constant variables, with their initial values."""

import math
import struct
from dataclasses import dataclass, field, replace

from ....grammar.ptx.syntax import (
    TYPE_BITS,
    Group,
    Module,
    Name,
    Number,
    Operand,
    PtxError,
    Variable,
)
from ..native.layout import padded
from .steps import Symbol

MAX_DATA_BYTES = 4 << 30
MAX_CONSTANT_BYTES = 64 << 10
_GAP = 256  # between variables, so that an overrun lands on nothing


@dataclass
class ModuleData:
    size: int = 0
    variables: dict[str, tuple[str, int, int]] = field(default_factory=dict)  # space, offset, size
    contents: list[tuple[int, str]] = field(default_factory=list)  # offset, bytes in hexadecimal
    # Addresses in initialisers: where, the offset pointed to, its first byte, how many bytes.
    pointers: list[tuple[int, int, int, int]] = field(default_factory=list)


def literal_bits(number: Number, type_: str) -> int | None:
    """The bits of a literal as an operand of a type, or None if it cannot be one."""
    bits, value = TYPE_BITS[type_], number.value
    if isinstance(value, int) and not number.float_bits:
        return None if "f" in type_ else value % (1 << bits)
    if type_[0] not in "fb" or type_[1:] not in ("32", "64"):
        return None
    if number.float_bits == bits:
        return int(value)
    if number.float_bits:
        raw = int(value).to_bytes(number.float_bits // 8, "little")
        value = struct.unpack("<f" if number.float_bits == 32 else "<d", raw)[0]
    try:
        packed = struct.pack("<f" if bits == 32 else "<d", value)
    except OverflowError:
        packed = struct.pack("<f", math.copysign(math.inf, value))
    return int.from_bytes(packed, "little")


def function_address(module: Module, name: str) -> int:
    return 16 * (list(module.functions).index(name) + 1)


def inner_name(variable: Variable) -> str:
    """Sets a variable that a function declares apart from others of its name."""
    return f"{variable.name} at line {variable.line}"


def lay_out(module: Module) -> tuple[ModuleData, dict[str, Symbol]]:
    data, symbols, constant_bytes = ModuleData(), {}, 0
    inner = [replace(x, name=inner_name(x)) for x in module.statements() if isinstance(x, Variable)]
    stored = [
        x for x in module.variables + inner if x.space in ("global", "const") and not x.external
    ]
    for variable in stored:
        offset = padded(data.size + _GAP, max(_GAP, variable.align))
        data.variables[variable.name] = (variable.space, offset, variable.size)
        symbols[variable.name] = Symbol("global", offset)
        data.size = offset + variable.size
        constant_bytes += variable.size * (variable.space == "const")
        if data.size > MAX_DATA_BYTES or constant_bytes > MAX_CONSTANT_BYTES:
            limit = MAX_DATA_BYTES if data.size > MAX_DATA_BYTES else MAX_CONSTANT_BYTES
            cause = f"{variable.name} takes .{variable.space} memory past {limit:,} bytes"
            raise PtxError(cause, variable.line)
    for variable in stored:
        if variable.initial is not None:
            _initialise(module, data, variable)
    return data, symbols


def _initialise(module: Module, data: ModuleData, variable: Variable) -> None:
    width, start = TYPE_BITS[variable.type] // 8, data.variables[variable.name][1]
    shape = variable.shape + (variable.vector,) * (variable.vector > 1)

    def scalar(item: Operand, at: int) -> bytes:
        bits = literal_bits(item, variable.type) if isinstance(item, Number) else None
        if isinstance(item, Name) and item.name in data.variables:
            target = data.variables[item.name][1] + item.offset
            data.pointers.append((at, target, item.byte or 0, width if item.byte is None else 1))
            bits = 0
        elif isinstance(item, Name) and item.name in module.functions:
            bits = function_address(module, item.name)
            bits = bits if item.byte is None else bits >> 8 * item.byte & 0xFF
        if bits is None:
            raise PtxError(
                f"{variable.name} has a value that is no .{variable.type}", variable.line
            )
        return (bits % (1 << 8 * width)).to_bytes(width, "little")

    def fill(item: Operand, shape: tuple[int, ...], at: int) -> None:
        items = item.items if isinstance(item, Group) else (item,)
        if isinstance(item, Group) != bool(shape) or len(items) > (shape or (1,))[0]:
            raise PtxError(f"the values of {variable.name} do not fit its shape", variable.line)
        stride = width * math.prod(shape[1:])
        if len(shape) > 1:
            for index, row in enumerate(items):
                fill(row, shape[1:], at + index * stride)
        else:
            row = b"".join(scalar(x, at + index * stride) for index, x in enumerate(items))
            data.contents.append((at, row.hex()))

    assert variable.initial is not None
    fill(variable.initial, shape, start)
