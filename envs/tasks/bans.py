"""Which instructions a task may use."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...grammar import Instruction, Kind
from ...grammar.ptx import syntax
from .types import TaskError

if TYPE_CHECKING:
    from .task import Task

_FLOAT_KINDS = {Kind.F32, Kind.F16X2, Kind.BF16X2}


def _is_under(name: str, prefix: str) -> bool:
    return (name + ".").startswith(prefix + ".")


def _bans_mnemonic(task: Task, mnemonic: str) -> bool:
    # A conversion between integers only widens an index or an address.
    if re.fullmatch(r"cvt(\.[us]\d+){2}", mnemonic):
        return False
    return any(_is_under(mnemonic, name) for name in task.banned)


def is_banned(task: Task, row: Instruction) -> bool:
    named = any(_is_under(row.name, name) for name in task.banned)
    return named or any(_bans_mnemonic(task, mnemonic) for mnemonic in row.mnemonics)


def usable_instructions(task: Task, rows: Sequence[Instruction], arch: int) -> list[Instruction]:
    """A search uses floats only of the kinds that the task has, and float32 beside any of them."""
    for name in task.banned:
        if not name.islower() and not any(_is_under(row.name, name) for row in rows):
            close = difflib.get_close_matches(name, [row.name for row in rows], 1, cutoff=0)
            raise TaskError(f"the banned opcode {name} does not exist (did you mean {close[0]}?)")
    kinds = {type_.kind for type_ in (*task.inputs, *task.outputs)} & _FLOAT_KINDS
    absent = _FLOAT_KINDS - kinds - ({Kind.F32} if kinds else set())
    allowed = (row for row in rows if row.arch <= arch and not is_banned(task, row))
    return [row for row in allowed if absent.isdisjoint((row.result, *row.sources))]


def mnemonics(module: syntax.Module) -> dict[str, int]:
    """Each instruction in a module, with a line on which it stands."""
    instructions = (x for x in module.statements() if isinstance(x, syntax.Instruction))
    return {".".join((x.opcode, *x.modifiers)): x.line for x in instructions}


def banned_in_ptx(task: Task, rows: Sequence[Instruction], module: syntax.Module) -> str:
    """Names a banned instruction, if any. A banned opcode bans the PTX that only it uses."""
    banned, allowed = set[str](), set[str]()
    for row in (x for x in rows if x.from_scratch):
        (banned if is_banned(task, row) else allowed).update(row.mnemonics)
    only_banned = {x.split(".")[0] for x in banned} - {x.split(".")[0] for x in allowed}
    only_banned -= {"cvt", "ld", "st"}
    for mnemonic, line in mnemonics(module).items():
        if _bans_mnemonic(task, mnemonic) or mnemonic.split(".")[0] in only_banned:
            return f"{mnemonic} (line {line})"
    return ""
