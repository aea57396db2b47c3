"""Fills in PTX templates."""

import functools
import math
import struct
from pathlib import Path
from typing import Any

import jinja2

from ..grammar.kernels.routines import ALONE
from .mma import opcode

# Jinja's usual delimiters collide with PTX's `{%r1, %r2}`.
_ENVIRONMENT = jinja2.Environment(
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="${",
    variable_end_string="}",
    comment_start_string="<#",
    comment_end_string="#>",
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def _exact(number: float, type_: str = "f32") -> str:
    """A float as PTX writes its bits."""
    prefix, code = ("0d", ">d") if type_ == "f64" else ("0f", ">f")
    return prefix + struct.pack(code, number).hex().upper()


def _listed(name: str, count: int, first: int = 0) -> str:
    """Numbered registers as a vector operand. One register stands without braces."""
    names = ", ".join(f"{name}{first + index}" for index in range(count))
    return names if count == 1 else f"{{{names}}}"


def _vector(count: int) -> str:
    return f".v{count}" * (count > 1)


# The Taylor series of 2^x, which is exact to float64 for |x| <= 1/2.
_EXP2_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(14)]
_NAMES = {"exact": _exact, "listed": _listed, "vector": _vector, "EXP2_SERIES": _EXP2_SERIES}
_NAMES |= {
    "BYTES": {"s8": 1, "f16": 2, "f32": 4, "f64": 8},
    "mma_opcode": opcode,
    "ALONE": ALONE,
    "INFINITY": math.inf,
    "LOG2_E": 1 / math.log(2),
}
# ptxas takes ASCII only, even in comments.
_ASCII = str.maketrans({"×": "x", "·": "*", "−": "-", "Σ": "sum", "∞": "inf", "ᵀ": "^T"})  # noqa: RUF001


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    loader = jinja2.FileSystemLoader([folder, Path(__file__).parent])
    environment = _ENVIRONMENT.overlay(loader=loader)
    environment.globals.update(_NAMES)
    return environment


def macro(template: Path, name: str, *arguments: Any, **keywords: Any) -> str:
    """Calls one of a template's macros."""
    module = _environment(template.parent).get_template(template.name).module
    return str(getattr(module, name)(*arguments, **keywords)).translate(_ASCII)


def render(template: Path, **values: Any) -> str:
    """Fills in a PTX template, which can import `macros.ptx.jinja` and the files beside it."""
    text = _environment(template.parent).get_template(template.name).render(values)
    return text.translate(_ASCII)
