"""The kernel language's opcode for each operation of an expression."""

from ...grammar.kernels.opcodes import OPCODES
from ..graph.expressions import COMPARISONS
from ..graph.types import Type

_BY_LETTER = {"min": "MIN", "max": "MAX", "where": "SEL", "masked": "SEL", "shr": "SHR"}
_BY_LETTER |= {x: f"LOP.{x.upper()}" for x in ("and", "or", "xor", "not")}
_BY_LETTER |= {x: f"RND.{x.upper()}" for x in ("floor", "ceil", "trunc")} | {"rint": "RND"}
_BY_LETTER |= {x: f"SETP.{x.upper()}" for x in COMPARISONS}
_RENAMED = {f"{x}{y}": f"{x}{y}.NAN" for x in "FD" for y in ("MIN", "MAX")}
_RENAMED |= {f"ILOP.{x}": f"LOP.{x}" for x in ("AND", "OR", "XOR", "NOT")}
_RENAMED |= {
    "FSETP.NE": "FSETP.NEU",
    "DSETP.NE": "DSETP.NEU",
    "FMOV": "MOV",
    "ISEL": "SEL",
    "ISHL": "SHL",
    "ISHR": "SHR.S32",
    "IMULHI": "IMUL.HI.U32",
    "FSQRT": "MUFU.SQRT.RN",
    "FRSQRT": "MUFU.RSQ.DENORM",
    "FEXP2": "MUFU.EX2.DENORM",
    "FQUICKEXP2": "MUFU.EX2",
    "FQUICKRCP": "MUFU.RCP",
    "FQUICKDIV": "FDIV.FULL",
    "F2I": "F2I.TRUNC",
}


def opcode(op: str, type: Type) -> str:
    """`type` is that of the operands. An operation may also be an opcode itself."""
    name = op if op in OPCODES else type.letter.upper() + _BY_LETTER.get(op, op.upper())
    return name if op in OPCODES else _RENAMED.get(name, name)


def conversion(source: Type, result: Type) -> str:
    """Empty if the register already holds the result."""
    name = f"{source.letter}2{result.letter}".upper()
    if source.compute_type is result.compute_type:
        return "" if result is result.compute_type else f"{name}.{result.name}"
    return _RENAMED.get(name, name)
