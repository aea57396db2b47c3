"""The SASS-like language: its instruction table, grammar, programs and lowering to PTX."""

from .language import Language
from .lowering import Body, lower, lower_body
from .program import Immediate, Predicate, Program, Register, SassError, Statement
from .table import TABLE, Instruction, Kind

__all__ = [
    "TABLE",
    "Body",
    "Immediate",
    "Instruction",
    "Kind",
    "Language",
    "Predicate",
    "Program",
    "Register",
    "SassError",
    "Statement",
    "lower",
    "lower_body",
]
