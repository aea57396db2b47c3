"""Runs a module's `apply` on symbols, for any one thread whose element exists.

Paths that part at a branch merge where they meet again, and loops unroll until they must end.
Memory is the thread's own element of each array, and variables at offsets that are known.
"""

import functools
import itertools
import re
import time
from collections import ChainMap
from collections.abc import Hashable
from typing import NamedTuple

from ...grammar.ptx import syntax
from ...grammar.ptx.syntax import TYPE_BITS, Address, Group, Instruction, Name, Number, Operand
from .rules import result_of
from .terms import Term, Unprovable, joined, pieces, resized, z3

_MAX_CALL_DEPTH = 16
_PLAIN_ACCESS = {"param", "local", "global", "nc", "v2", "v4", "ca", "cg", "cs", "wb", "func"}


class Place(NamedTuple):
    """A register, or with an address a variable in memory."""

    key: int
    bits: int
    address: int | None = None


class State(NamedTuple):
    reached: Term
    values: dict[Hashable, Term]  # of registers by key, of bytes by address, and of outputs


Names = ChainMap[str, Place | int]  # A label is its instruction's number.


def _merged(a: State, b: State) -> State:
    values = {}
    for key, either in (a.values | b.values).items():
        ours, theirs = (x.values.get(key, z3.FreshConst(either.sort())) for x in (a, b))
        values[key] = ours if ours.eq(theirs) else z3.If(a.reached, ours, theirs)
    return State(z3.simplify(z3.Or(a.reached, b.reached)), values)


class Execution:
    def __init__(
        self, module: syntax.Module, inputs: list[Term], given: Term, deadline: float
    ) -> None:
        self._module, self._inputs, self._deadline = module, inputs, deadline
        self._keys = itertools.count(1)
        self._specials = {x: z3.BitVec(x, 32) for x in ("%ctaid.x", "%ntid.x", "%tid.x")}
        block, threads, thread = self._specials.values()
        self._index, self._count = block * threads + thread, z3.BitVec("n", 32)
        self._pointers: list[Term] = []
        self._solver = z3.Solver()
        self._solver.set(ctrl_c=False)
        self._solver.add(given, self._index >= 0, self._index < self._count)

    def outputs(self) -> list[Term]:
        entry, names, state = self._module.functions["apply"], Names(), State(z3.BoolVal(True), {})
        self._pointers = [z3.BitVec(f"array{at}", 64) for at in range(len(entry.parameters) - 1)]
        for variable, value in zip(entry.parameters, [*self._pointers, self._count], strict=True):
            self._store(state, self._declare(variable, names).address or 0, value)
        try:
            values = self._run(entry, names, state, 0).values
        except (z3.Z3Exception, LookupError, ValueError, RecursionError):
            raise Unprovable("an instruction has operands that its rule does not know") from None
        places = range(len(self._inputs), len(self._pointers))
        return [values.get(("array", at), z3.FreshConst(z3.BitVecSort(32))) for at in places]

    def _declare(self, variable: syntax.Variable, names: Names) -> Place:
        if variable.space not in ("reg", "param", "local") or (
            variable.space == "reg" and variable.vector > 1
        ):
            raise Unprovable(f"there is no rule for the variable {variable.name}")
        key = next(self._keys)
        place = Place(key, TYPE_BITS[variable.type], None if variable.space == "reg" else key << 20)
        names[variable.name + "<" * (variable.count is not None)] = place
        return place

    def _flatten(
        self, scope: syntax.Scope, outer: Names, code: list[tuple[Instruction, Names]]
    ) -> None:
        names = outer.new_child()
        for statement in scope.statements:
            if isinstance(statement, syntax.Scope):
                self._flatten(statement, names, code)
            elif isinstance(statement, syntax.Variable):
                self._declare(statement, names)
            elif isinstance(statement, syntax.Label):
                names[statement.name] = len(code)
            else:
                code.append((statement, names))

    def _can_hold(self, condition: Term) -> bool:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        self._solver.set(timeout=1 + int(1000 * left))
        return not z3.is_false(condition) and (
            z3.is_true(condition) or self._solver.check(condition) != z3.unsat
        )

    def _run(self, function: syntax.Function, names: Names, state: State, depth: int) -> State:
        if function.body is None or depth > _MAX_CALL_DEPTH:
            raise Unprovable(f"the call of {function.name} cannot be followed")
        code: list[tuple[Instruction, Names]] = []
        self._flatten(function.body, names, code)
        waiting = {0: state}

        def go(to: int, state: State) -> None:
            waiting[to] = _merged(waiting[to], state) if to in waiting else state

        while waiting and (at := min(waiting)) < len(code):
            (instruction, names), state = code[at], waiting.pop(at)
            if time.monotonic() > self._deadline:
                raise TimeoutError
            if instruction.guard:
                guard = self._read(instruction.guard, 1, names, state) == 1
                taken, skipped = (
                    z3.simplify(z3.And(state.reached, x)) for x in (guard, z3.Not(guard))
                )
                jumps = instruction.opcode in ("bra", "ret", "exit")
                if jumps and not self._can_hold(taken):
                    go(at + 1, state)
                    continue
                if not jumps or self._can_hold(skipped):
                    go(at + 1, State(skipped, dict(state.values)))
                    state = State(taken, state.values)
            if instruction.opcode == "ret" or (instruction.opcode, depth) == ("exit", 0):
                go(len(code), state)
            elif instruction.opcode == "bra":
                target = instruction.operands[0]
                label = names.get(target.name) if isinstance(target, Name) else None
                if not isinstance(label, int):
                    raise Unprovable(f"the branch on line {instruction.line} cannot be followed")
                go(label, state)
            elif instruction.opcode == "call":
                go(at + 1, self._call(instruction, names, state, depth))
            else:
                self._execute(instruction, names, state)
                go(at + 1, state)
        return waiting[len(code)]

    def _call(self, instruction: Instruction, names: Names, state: State, depth: int) -> State:
        operands = instruction.operands
        at = int(isinstance(operands[0], Group))
        callee = self._module.functions.get(getattr(operands[at], "name", ""))
        if callee is None:
            raise Unprovable(f"the call on line {instruction.line} cannot be followed")
        results, arguments = (
            x[0].items if x and isinstance(x[0], Group) else ()
            for x in (operands[:at], operands[at + 1 :])
        )
        own = Names()
        for variable, argument in zip(callee.parameters, arguments, strict=True):
            self._declare(variable, own)
            self._pass(argument, names, Name(variable.name), own, variable.size, state)
        for variable in callee.results:
            self._declare(variable, own)
        state = self._run(callee, own, state, depth + 1)
        for variable, result in zip(callee.results, results, strict=False):
            self._pass(Name(variable.name), own, result, names, variable.size, state)
        return state

    def _pass(
        self, source: Operand, theirs: Names, target: Operand, ours: Names, size: int, state: State
    ) -> None:
        """An argument or a result, which is a register or a `.param` variable on each side."""
        start = self._place(source, theirs).address if isinstance(source, Name) else None
        value = (
            self._load(state, start, size) if start else self._read(source, 8 * size, theirs, state)
        )
        if address := self._place(target, ours).address:
            self._store(state, address, value)
        else:
            self._write(target, value, False, ours, state)

    def _place(self, operand: Operand, names: Names) -> Place:
        name = operand.name if isinstance(operand, Name) else ""
        stem = re.sub(r"\d+$", "<", name)
        for scope in names.maps:
            if isinstance(place := scope.get(name, scope.get(stem)), Place):
                number = 0 if name in scope else 1 + int(name[len(stem) - 1 :])
                return place._replace(key=-(place.key << 32 | number))
        raise Unprovable(f"there is no rule for the operand {name or 'list'}")

    def _read(self, operand: Operand, bits: int, names: Names, state: State) -> Term:
        if isinstance(operand, Number) and isinstance(operand.value, int):
            return z3.BitVecVal(operand.value if bits > 1 else int(operand.value != 0), bits)
        if isinstance(operand, Group) and operand.kind == "{":
            return joined(
                [self._read(x, bits // len(operand.items), names, state) for x in operand.items]
            )
        if isinstance(operand, Name) and operand.name in self._specials:
            return resized(self._specials[operand.name], bits)
        place = self._place(operand, names)
        assert isinstance(operand, Name)
        if place.address:
            return z3.BitVecVal(place.address + operand.offset, bits)
        if place.key not in state.values:
            state.values[place.key] = z3.FreshConst(z3.BitVecSort(place.bits))
        value = resized(state.values[place.key], bits)
        return ~value if operand.negated else value + operand.offset if operand.offset else value

    def _write(
        self, operand: Operand, value: Term, signed: bool, names: Names, state: State
    ) -> None:
        if isinstance(operand, Group) and operand.kind == "{":
            parts = pieces(value, value.size() // len(operand.items))
            for item, part in zip(operand.items, parts, strict=True):
                self._write(item, part, signed, names, state)
        elif operand != Name("_"):
            place = self._place(operand, names)
            state.values[place.key] = resized(value, place.bits, signed)

    def _load(self, state: State, address: int, size: int) -> Term:
        fresh = functools.partial(z3.FreshConst, z3.BitVecSort(8))
        data = [state.values.setdefault(address + at, fresh()) for at in range(size)]
        return z3.simplify(joined(data))

    def _store(self, state: State, address: int, value: Term) -> None:
        state.values.update(enumerate(pieces(value, 8), address))

    def _execute(self, instruction: Instruction, names: Names, state: State) -> None:
        name, modifiers, operands = instruction.opcode, instruction.modifiers, instruction.operands
        signed = next((x for x in modifiers if x in TYPE_BITS), "b")[0] == "s"
        if name in ("ld", "st"):
            self._access(instruction, signed, names, state)
            return
        if name == "cvta":
            name, modifiers = "mov", modifiers[-1:]

        def source(place: int, bits: int) -> Term:
            return self._read(operands[1 + place], bits, names, state)

        result = result_of(name, modifiers, source)
        self._write(operands[0], result, signed, names, state)

    def _access(self, instruction: Instruction, signed: bool, names: Names, state: State) -> None:
        *qualifiers, type_ = instruction.modifiers
        loads, line = instruction.opcode == "ld", instruction.line
        data, where = instruction.operands[:2][:: 1 if loads else -1]
        bits = TYPE_BITS.get(type_, 0) * (len(data.items) if isinstance(data, Group) else 1)
        if (
            not (isinstance(where, Address) and where.base and bits)
            or set(qualifiers) - _PLAIN_ACCESS
        ):
            raise Unprovable(f"there is no rule for the access on line {line}")
        address = z3.simplify(self._read(where.base, 64, names, state) + where.offset)
        if z3.is_bv_value(address) and "global" not in qualifiers:
            if loads:
                self._write(
                    data, self._load(state, address.as_long(), bits // 8), signed, names, state
                )
            else:
                self._store(state, address.as_long(), self._read(data, bits, names, state))
            return
        array = self._array_at(address, state) if bits == 32 else None
        if array is None or loads != (array < len(self._inputs)):
            raise Unprovable(f"line {line} uses memory other than the thread's own elements")
        if loads:
            self._write(data, self._inputs[array], signed, names, state)
        else:
            state.values["array", array] = self._read(data, 32, names, state)

    def _array_at(self, address: Term, state: State) -> int | None:
        own = [pointer + 4 * resized(self._index, 64) for pointer in self._pointers]
        for slowly, at in itertools.product((False, True), range(len(own))):
            differs = z3.simplify(z3.And(state.reached, address - own[at] != 0))
            if z3.is_false(differs) or slowly and not self._can_hold(differs):
                return at
        return None
