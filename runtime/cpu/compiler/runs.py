"""Joins neighbouring loads, or stores, through one register into a step that is checked once."""

from dataclasses import replace

from .pieces import WATCHING
from .steps import Memory, Register, Run, Several, Step, walk

LONGEST_RUN = 8


def _parts(step: Step) -> tuple[Memory, list[Register]] | None:
    """The address and the registers, of an access that may be in a run."""
    plain = WATCHING.isdisjoint(step.modifiers) and "release" not in step.modifiers
    if step.opcode not in ("ld", "st") or len(step.operands) != 2 or not plain:
        return None
    address, values = step.operands[:: 1 if step.opcode == "st" else -1]
    if not isinstance(address, Memory) or not isinstance(address.base, Register):
        return None
    items = values.items if isinstance(values, Several) and values.kind == "{" else [values]
    registers = [x for x in items if isinstance(x, Register) and not x.negated]
    is_whole = step.used_bytes == -1 and len(registers) == len(items)
    return (address, registers) if is_whole and address.base not in walk(values) else None


def _extended(run: Step, step: Step) -> Step | None:
    alike = all(getattr(run, x) == getattr(step, x) for x in ("opcode", "modifiers", "is_checked"))
    if not (alike and repr(run.guard) == repr(step.guard) and run.run.length < LONGEST_RUN):
        return None
    if not ((first := _parts(run)) and (own := _parts(step))) or first[0].base != own[0].base:
        return None
    length, apart = run.run.length, (own[0].offset - first[0].offset, step.line - run.line)
    longer = Run(length + 1, *(apart if length == 1 else run.run[1:]))
    fits = [x.bits for x in first[1]] == [x.bits for x in own[1]] * length
    if not fits or apart != (longer.bytes * length, longer.lines * length):
        return None
    operands = first[0], Several("{", (*first[1], *own[1]))
    return replace(run, operands=operands[:: 1 if run.opcode == "st" else -1], run=longer)


def joined(steps: list[Step]) -> list[Step]:
    found: list[Step] = []
    for step in steps:
        if found and (longer := _extended(found[-1], step)):
            found[-1] = longer
        else:
            found.append(step)
    return found
