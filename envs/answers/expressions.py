"""Evaluates the arithmetic in launch comments as C would. Nothing is ever executed."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...grammar.ptx.operands import quotient
from .reply import AnswerError

_INTEGERS = {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
TYPES = {name: dtype for dtype, name in _INTEGERS.items()} | {
    "float": "float32",
    "double": "float64",
    "float2": "complex64",
    "float4": "complex128",
    **dict.fromkeys(("half", "__half", "nv_bfloat16", "__nv_bfloat16"), "float16"),
    "int": "int32",
    "unsigned": "uint32",
    "unsigned int": "uint32",
    "short": "int16",
    "long": "int64",
    "long long": "int64",
    "unsigned long long": "uint64",
    "size_t": "uint64",
    "char": "int8",
    "unsigned char": "uint8",
    "bool": "uint8",
}  # Each has a NumPy type of its size.
_SUFFIX = re.compile(r"(?<![\w.])(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)(?:f|u?l{0,2})\b", re.IGNORECASE)
_SIZE_OF = re.compile(r"sizeof ?\( ?([\w ]+?) ?\)")
_CAST = re.compile(r"\((int|unsigned|unsigned int|long|long long|size_t|u?int64_t|float)\) ?")
Outcomes = set[tuple[str, int]]  # each with the text of its expression


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: quotient,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Mod: lambda a, b: a - b * quotient(a, b),
    ast.LShift: lambda a, b: a << min(b, 64),
}


def dtype_of(name: str) -> np.dtype:
    if name not in TYPES:
        raise AnswerError(f"{name!r} is not a type such as float, half, double or int")
    return np.dtype(TYPES[name])


def evaluated(
    text: str, names: Mapping[str, int | str], outcomes: Outcomes | None = None
) -> list[Any]:
    """Of a list with commas. A value is a number, a `dim3` as a tuple, or an array's name.

    `outcomes` gets how its decisions came out, as the CPU device records those of a kernel.
    """
    plain = _SIZE_OF.sub(lambda x: str(dtype_of(x[1]).itemsize), text)
    plain = _CAST.sub(lambda x: "1.0 * " if x[1] == "float" else "", _SUFFIX.sub(r"\1", plain))
    plain = re.sub(r"(?<![\w.])(?=[A-Za-z_])", "_", plain)  # A size may be called `in` or `lambda`.
    try:
        listed = ast.parse(f"[{plain}]", mode="eval").body
        if not isinstance(listed, ast.List):
            raise SyntaxError
        return [_value(x, names, set() if outcomes is None else outcomes) for x in listed.elts]
    except ZeroDivisionError:
        raise AnswerError(f"`{text}` divides by zero") from None
    except AnswerError:
        raise
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise AnswerError(
            f"cannot evaluate `{text}`: use arrays by name, and numbers with + - * / % << >> & |, "
            "min, max, sizeof and dim3"
        ) from None


def _value(node: ast.expr, names: Mapping[str, int | str], outcomes: Outcomes) -> Any:
    def number(inner: ast.expr) -> float:
        if not isinstance(value := _value(inner, names, outcomes), int | float):
            raise TypeError
        return value

    plain: list[float] = []  # A decision has an outcome for each of these that its result is not.
    match node:
        case ast.Constant(value=int() | float() as result):
            pass
        case ast.Name(id=name):
            if name[1:] not in names:
                raise AnswerError(
                    f"{name[1:]} is unknown here: comments can use {', '.join(names)}, and no macro"
                )
            return names[name[1:]]
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](first := number(left), number(right))
            if isinstance(sign, ast.Div | ast.RShift):
                plain = [0]
            elif isinstance(sign, ast.Mod | ast.BitAnd):
                plain = [first]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](number(operand))
        case ast.Call(func=ast.Name(id="_min" | "_max" as name), args=[a, b], keywords=[]):
            plain = [number(a), number(b)]
            result = (min if name == "_min" else max)(plain)
        case ast.Call(func=ast.Name(id="_dim3"), args=[_, *_] as sizes, keywords=[]):
            return tuple(map(number, sizes))
        case _:
            raise SyntaxError
    if not abs(result) < (2**63 if isinstance(result, int) else float("inf")):
        raise AnswerError("a number in the comment is too large")
    if differences := [n for n, x in enumerate(plain) if x != result]:
        text = re.sub(r"\b_", "", ast.unparse(node))
        outcomes.update((text, n) for n in differences)
    return result
