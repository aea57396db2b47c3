"""Gives registers and predicates to steps that each make a new value."""

from collections.abc import Sequence
from typing import NamedTuple

from .language import MAX_REGISTER
from .program import Immediate, Predicate, Program, Register, Source, Statement
from .table import Instruction, Kind
from .vocabulary import PREDICATES


class Step(NamedTuple):
    """An operand is an immediate, or the number of a value: the inputs, and then each step's."""

    instruction: Instruction
    operands: tuple[int | Immediate, ...]


def allocated(
    steps: Sequence[Step], inputs: int, results: Sequence[int]
) -> tuple[Program, list[int]]:
    """The program, and the step of each statement.

    A comparison stands just before its first use, and again if its predicate was needed meanwhile.
    Registers are used again only when there are no new ones.
    """
    registers, predicates = {at: at for at in range(inputs)}, dict[int, int]()
    statements, origins, fresh = list[Statement](), list[int](), inputs

    def needs(value: int) -> list[int]:
        read = [x for x in steps[value - inputs].operands if isinstance(x, int)]
        return [y for x in read for y in (needs(x) if is_test(x) else [x])]

    def is_test(value: int) -> bool:
        return value >= inputs and steps[value - inputs].instruction.result == Kind.PREDICATE

    def source(operand: int | Immediate) -> Source:
        if isinstance(operand, Immediate):
            return operand
        if not is_test(operand):
            return Register(registers[operand])
        if operand not in predicates:
            full = len(predicates) == PREDICATES
            predicates[operand] = (
                predicates.pop(next(iter(predicates))) if full else len(predicates)
            )
            write(operand, Predicate(predicates[operand]))
        return Predicate(predicates[operand])

    def write(value: int, result: Register | Predicate) -> None:
        instruction, operands = steps[value - inputs]
        statements.append(Statement(instruction, result, tuple(map(source, operands))))
        origins.append(value - inputs)

    words = [value for value in range(inputs, inputs + len(steps)) if not is_test(value)]
    last_use = {x: value for value in words for x in needs(value)}
    for value in words:
        if fresh <= MAX_REGISTER:
            number, fresh = fresh, fresh + 1
        else:
            dead = next(x for x in registers if last_use.get(x, 0) < value and x not in results)
            number = registers.pop(dead)
        write(value, Register(number))
        registers[value] = number
    return Program(tuple(statements), tuple(Register(registers[x]) for x in results)), origins
