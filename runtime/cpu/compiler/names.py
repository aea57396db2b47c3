"""Resolves the names in nested scopes to registers, addresses and places."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from ....grammar.ptx import syntax
from ....grammar.ptx.syntax import TYPE_BITS, Address, Group, Name, Number, PtxError, Variable
from .steps import SINK, Memory, Operand, Place, Register, Several, Special, Symbol

_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
_COMPONENTS = {name: index % 4 for index, name in enumerate("xyzwrgba")}


@dataclass
class Declared:
    """A variable in memory."""

    variable: Variable
    symbol: Symbol


@dataclass
class Names:
    """One scope. `prefix` makes its registers and labels unique in the flattened kernel."""

    parent: Names | None
    prefix: str
    registers: dict[str, Variable] = field(default_factory=dict)
    ranges: dict[str, Variable] = field(default_factory=dict)
    memory: dict[str, Declared] = field(default_factory=dict)
    labels: dict[str, syntax.Label] = field(default_factory=dict)

    def declare(self, variable: Variable, symbol: Symbol | None = None) -> None:
        name, ranged = variable.name, variable.count is not None
        if name in self.ranges if ranged else name in self.registers or name in self.memory:
            raise PtxError(f"{name} is declared twice", variable.line)
        if symbol is not None:
            self.memory[name] = Declared(variable, symbol)
        elif variable.shape or variable.type == "b128":
            raise PtxError(f"{name}: register arrays and .b128 are not supported", variable.line)
        else:
            (self.ranges if ranged else self.registers)[name] = variable

    def find(self, name: str) -> Register | Several | Declared | Place | None:
        base, _, component = name.partition(".")
        scope: Names | None = self
        while scope is not None:
            if variable := scope._register(base):
                unique, bits = scope.prefix + base, TYPE_BITS[variable.type]
                parts = [Register(f"{unique}.{i}", bits) for i in range(variable.vector)]
                if variable.vector == 1:
                    return None if component else Register(unique, bits)
                if not component:
                    return Several("{", tuple(parts))
                index = _COMPONENTS.get(component, 4)
                return parts[index] if index < len(parts) else None
            if name in scope.memory:
                return scope.memory[name]
            if name in scope.labels:
                return Place(scope.prefix + name)
            scope = scope.parent
        return None

    def _register(self, name: str) -> Variable | None:
        if name in self.registers:
            return self.registers[name]
        numbered = _NUMBERED.fullmatch(name) if self.ranges else None
        if numbered:
            stem, digits = numbered.groups()
            for cut in range(len(digits)):  # `%r1<8>` declares `%r10` to `%r17`.
                variable = self.ranges.get(stem + digits[:cut])
                if variable and int(digits[cut:]) < (variable.count or 0):
                    return variable
        return None

    def targets(self, name: str, line: int) -> tuple[str, ...]:
        if name in self.labels and (targets := self.labels[name].targets):
            return targets
        if self.parent is None:
            raise PtxError(f"{name} is not a list of branch targets", line)
        return self.parent.targets(name, line)

    def resolve(self, operand: syntax.Operand, line: int) -> Operand:
        if isinstance(operand, Number):
            return operand
        if isinstance(operand, Address):
            base = operand.base and self.resolve(operand.base, line)
            if base is not None and not isinstance(base, Register | Symbol):
                raise PtxError(f"{operand.base and operand.base.name} is not an address", line)
            return Memory(base, operand.offset)
        if isinstance(operand, Group):
            if operand.kind == "index":
                return self._element(operand, line)
            return Several(operand.kind, tuple(self.resolve(x, line) for x in operand.items))
        found = SINK if operand.name == "_" else self.find(operand.name)
        if isinstance(found, Declared):
            return replace(found.symbol, offset=found.symbol.offset + operand.offset)
        if operand.offset and isinstance(found, Register) and found.bits > 1:
            return Memory(found, operand.offset)
        if operand.offset:
            raise PtxError(f"a constant cannot be added to {operand.name} here", line)
        if isinstance(found, Register):
            return replace(found, negated=True) if operand.negated else found
        return found or Special(operand.name)

    def _element(self, operand: Group, line: int) -> Memory:
        array, *indices = operand.items
        found = self.find(array.name) if isinstance(array, Name) else None
        index = indices[0] if len(indices) == 1 else None
        if not isinstance(found, Declared) or not isinstance(index, Number):
            raise PtxError("only a variable can be indexed, and only by a constant", line)
        return Memory(found.symbol, int(index.value) * found.variable.element_bytes)
