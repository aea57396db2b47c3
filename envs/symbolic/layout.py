"""What a function's names stand for, and the order in which its instructions are followed."""

import itertools
import re
from collections import ChainMap
from typing import NamedTuple

from ...grammar.ptx import syntax
from ...grammar.ptx.syntax import TYPE_BITS, Instruction, Name, Operand
from ...runtime.cpu.compiler.variables import inner_name, lay_out
from .memory import Region
from .values import Unsupported, Value, constant


class Register(NamedTuple):
    key: int
    bits: int
    number: int = -1  # among those of one declaration, such as `%r<8>`


# A label is its instruction's number.
Names = ChainMap[str, Register | Region | syntax.Label | int]


class Variables:
    def __init__(self, module: syntax.Module) -> None:
        self._keys, (self._data, _) = itertools.count(), lay_out(module)
        self._tables: dict[str, Region] = {}
        self.names = Names({x.name: self._table(x, x.name) for x in module.variables})

    def declare(self, variable: syntax.Variable, names: Names) -> None:
        name, space = variable.name + "<" * (variable.count is not None), variable.space
        if space == "reg" and variable.vector > 1:
            raise Unsupported(f"there is no rule for the vector register {name}")
        if space == "reg":
            names[name] = Register(next(self._keys), TYPE_BITS[variable.type])
        elif space in ("param", "local"):
            called = "a local array" if space == "local" else name
            names[name] = Region(called, space, variable.size, variable.align)
        else:
            names[name] = self._table(variable, inner_name(variable))

    def _table(self, variable: syntax.Variable, key: str) -> Region:
        """A variable outside the function stands for its initial values, if it has any."""
        name, image = syntax.plain_name(variable.name), bytearray()

        def content(at: int) -> Value:
            if variable.initial is None:
                raise Unsupported(f"it reads the variable {name}, which has no initial value")
            if not image:
                image.extend(self._image(key, name))
            return constant(8, image[at])

        region = Region(name, variable.space, variable.size, variable.align, content, False)
        return self._tables.setdefault(key, region)

    def _image(self, key: str, name: str) -> bytearray:
        _, start, size = self._data.variables[key]
        if any(start <= at < start + size for at, *_ in self._data.pointers):
            raise Unsupported(f"it reads {name}, which holds addresses")
        image = bytearray(size)
        for at, text in self._data.contents:
            if start <= at < start + size:
                image[at - start : at - start + len(text) // 2] = bytes.fromhex(text)
        return image


def place_of(operand: Operand, names: Names) -> Register | Region:
    name = operand.name if isinstance(operand, Name) else ""
    stem = re.sub(r"\d+$", "<", name)
    for scope in names.maps:
        if isinstance(place := scope.get(name), Register | Region):
            if isinstance(place, Region) and place.space == "shared":
                raise Unsupported("it uses shared memory")
            return place
        if isinstance(place := scope.get(stem), Register):
            return place._replace(number=int(name[len(stem) - 1 :]))
    raise Unsupported(f"there is no rule for the operand {name or 'list'}")


class Code(NamedTuple):
    instructions: list[tuple[Instruction, Names]]
    targets: dict[int, list[int]]  # of each branch
    ranks: dict[int, int]  # Only a loop leads to an instruction of a lower rank.


def flattened(body: syntax.Scope, outer: Names, variables: Variables) -> Code:
    instructions: list[tuple[Instruction, Names]] = []

    def add(scope: syntax.Scope, names: Names) -> None:
        for statement in scope.statements:
            if isinstance(statement, syntax.Scope):
                add(statement, names.new_child())
            elif isinstance(statement, syntax.Variable):
                variables.declare(statement, names)
            elif isinstance(statement, syntax.Label):
                names[statement.name] = statement if statement.targets else len(instructions)
            else:
                instructions.append((statement, names))

    add(body, outer.new_child())
    targets = {
        at: _targets(*x) for at, x in enumerate(instructions) if x[0].opcode in ("bra", "brx")
    }
    return Code(instructions, targets, _ranks([x for x, _ in instructions], targets))


def _targets(instruction: Instruction, names: Names) -> list[int]:
    label = names.get(getattr(instruction.operands[-1], "name", ""))
    found = (
        [names.get(x) for x in label.targets or ()] if isinstance(label, syntax.Label) else [label]
    )
    if not all(isinstance(x, int) for x in found):
        raise Unsupported(f"the branch on line {instruction.line} cannot be followed")
    return [x for x in found if isinstance(x, int)]


def _ranks(instructions: list[Instruction], targets: dict[int, list[int]]) -> dict[int, int]:
    """Reverse postorder. The furthest way is taken first, which puts a loop's exit after it."""
    end = len(instructions)
    order, seen, stack = [end], {end}, [(0, False)]
    while stack:
        at, finished = stack.pop()
        if finished:
            order.append(at)
        elif at not in seen:
            seen.add(at)
            stops = instructions[at].opcode in ("bra", "brx", "ret") and not instructions[at].guard
            following = sorted([*targets.get(at, ()), *[at + 1] * (not stops)])
            stack += [(at, True), *((x, False) for x in following)]
    return {at: rank for rank, at in enumerate(reversed(order))}
