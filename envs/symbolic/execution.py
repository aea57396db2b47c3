"""Runs a PTX function on symbols, for one thread and all its inputs at once.

Paths that part at a branch merge where they meet again, and loops unroll until they must end. In a
loop that does not, whatever changes becomes unknown: then the results say nothing, but every byte
that the function can read or write is still found.
"""

import collections
import re
from collections.abc import Callable, Mapping, Sequence

from ...grammar.ptx import syntax
from ...grammar.ptx.syntax import TYPE_BITS, Address, Group, Instruction, Name, Number, Operand
from ...runtime.cpu.compiler.variables import literal_bits
from .instructions import Op, results_of
from .layout import Code, Names, Register, Variables, flattened, place_of
from .memory import Fault, Memory, Region, View
from .paths import Path, State, may_hold, merged, widened
from .values import (
    TRUE,
    Unsupported,
    Value,
    address,
    all_of,
    binary,
    constant,
    inverted,
    joined,
    pieces,
    resized,
    select,
    undefined,
    unknown,
)

MOST_ROUNDS = 256  # of a loop
_MOST_STEPS = 30_000  # after which no loop is unrolled any further
_GIVING_UP = 10 * _MOST_STEPS
_SPACES = {"param", "local", "global", "const"}
_PLAIN_ACCESS = {"nc", "v2", "v4", "ca", "cg", "cs", "lu", "wb", "func", *_SPACES}
_CARRY = "carry"
_NOT_ELEMENTWISE = {
    r"%n?(tid|ctaid|laneid|warpid|smid|lanemask)": "it reads its thread's index",
    r"%(clock|globaltimer)": "it reads a clock",
    r"(shfl|vote|bar|barrier|redux|match|mma|wmma|activemask)\.": "it works with other threads",
    r".*\.shared": "it uses shared memory",
    r"(atom|red)\.": "it uses atomics",
    r".*\.volatile": "it uses volatile memory",
}


def _refuse_by_name(name: str) -> None:
    for pattern, cause in _NOT_ELEMENTWISE.items():
        if re.match(pattern, name):
            raise Unsupported(cause)


class Execution:
    """`can_hold` may know more than ranges do about which paths some input takes."""

    def __init__(
        self,
        module: syntax.Module,
        specials: Mapping[str, Value] = {},
        can_hold: Callable[[Path], bool] = lambda _: True,
    ) -> None:
        self.memory, self.variables = Memory(), Variables(module)
        self.loops = False
        self.unbounded = False  # whether a loop or a recursion was not followed to its end
        self._module, self._specials, self._can_hold = module, specials, can_hold
        self._steps, self._running = 0, list[str]()

    def run(
        self, function: syntax.Function, arguments: Sequence[Value]
    ) -> tuple[State, list[Value]]:
        """The state afterwards, and the results."""
        try:
            state, results = self._call(function, arguments, State((), {}))
        except (LookupError, ValueError, StopIteration, RecursionError):
            raise Unsupported("an instruction has operands that its rule does not know") from None
        if state is None:
            raise Unsupported("it never returns")
        return state, results

    def _call(
        self, function: syntax.Function, arguments: Sequence[Value], state: State
    ) -> tuple[State | None, list[Value]]:
        names = self.variables.names.new_child()
        for variable in (*function.parameters, *function.results):
            self.variables.declare(variable, names)
        for variable, value in zip(function.parameters, arguments, strict=True):
            self._put(Name(variable.name), value, names, state)
        assert function.body
        self._running.append(function.name)
        after = self._run(flattened(function.body, names, self.variables), function, state)
        self._running.pop()
        if after is None:
            return None, []
        return after, [self._get(Name(x.name), x.size, names, after) for x in function.results]

    def _run(self, code: Code, function: syntax.Function, state: State) -> State | None:
        waiting, end = {0: [state]}, len(code.instructions)
        rounds, widest = collections.Counter[int](), dict[int, State]()
        endings = ("ret", "exit") if function.is_entry else ("ret",)

        def go(to: int, state: State) -> None:
            if code.ranks[to] <= code.ranks[at]:
                rounds[to], self.loops = rounds[to] + 1, True
                if rounds[to] > MOST_ROUNDS or self._steps > _MOST_STEPS:
                    self.unbounded = True
                    if (wider := widened(widest.get(to), state)) is None:
                        return
                    widest[to], state = wider, wider._replace(values=dict(wider.values))
            waiting.setdefault(to, []).append(state)

        while waiting and (at := min(waiting, key=code.ranks.__getitem__)) != end:
            (instruction, names), state = code.instructions[at], merged(waiting.pop(at))
            self._steps += 1
            if self._steps > _GIVING_UP:
                raise Unsupported(f"following it takes more than {_GIVING_UP:,} steps")
            guard = (
                self._read(instruction.guard, "pred", names, state) if instruction.guard else TRUE
            )
            ways = [(guard, True), (inverted(guard), False)]
            for runs, own in self._split(state, ways, instruction):
                if not runs:
                    go(at + 1, own)
                elif instruction.opcode in ("bra", "brx"):
                    for to, further in self._jump(instruction, code.targets[at], names, own):
                        go(to, further)
                elif instruction.opcode in endings:
                    go(end, own)
                elif after := self._execute(instruction, names, own):
                    go(at + 1, after)
        return merged(waiting[end]) if waiting else None

    def _split(
        self, state: State, ways: Sequence[tuple[Value, int]], instruction: Instruction
    ) -> list[tuple[int, State]]:
        """The state on each way that some input takes. Together the ways cover all."""
        ways = [way for way in ways if way[0].number != 0]
        if ways[1:] and instruction.opcode in ("bra", "brx", "ret", "exit"):
            paths = [(*state.path, condition) for condition, _ in ways]
            ways = [
                x for x, y in zip(ways, paths, strict=True) if may_hold(y) and self._can_hold(y)
            ]
        return [(to, state.given(condition) if ways[1:] else state) for condition, to in ways]

    def _jump(
        self, instruction: Instruction, targets: list[int], names: Names, state: State
    ) -> list[tuple[int, State]]:
        if instruction.opcode == "bra":
            return [(targets[0], state)]
        index = self._read(instruction.operands[0], "u32", names, state)
        beyond = all_of([*state.path, inverted(binary("ult", index, len(targets)))])
        self.memory.faults.append(Fault(beyond, f"line {instruction.line} may jump anywhere"))
        ways = [(binary("eq", index, case), to) for case, to in enumerate(targets)]
        return self._split(state, ways, instruction)

    def _execute(self, instruction: Instruction, names: Names, state: State) -> State | None:
        """None if the thread goes no further."""
        opcode = instruction.opcode
        modifiers = instruction.modifiers
        operands = instruction.operands
        _refuse_by_name(".".join((opcode, *modifiers, "")))
        if opcode == "call":
            return self._call_from(instruction, names, state)
        if opcode == "trap":
            self.memory.faults.append(
                Fault(all_of(state.path), f"line {instruction.line} may trap")
            )
            return None
        signed = next((x for x in modifiers if x in TYPE_BITS), "b")[0] == "s"
        if opcode in ("ld", "st"):
            self._access(instruction, signed, names, state)
            return state

        def source(place: int, type_: str, exactly: bool) -> Value:
            return self._read(operands[1 + place], type_, names, state, exactly)

        def carry(new: Value | None) -> Value:
            state.values[_CARRY] = new or state.values.get(_CARRY) or undefined(1)
            return state.values[_CARRY]

        if opcode == "cvta":
            results = [_converted(source(0, modifiers[-1], True), modifiers)]
        else:
            results = results_of(Op(opcode, modifiers, len(operands) - 1, source, carry))
        first = operands[0]
        targets = first.items if isinstance(first, Group) and first.kind == "|" else [first]
        for at, target in enumerate(targets):
            self._write(target, results[at], signed, names, state)
        return state

    def _call_from(self, instruction: Instruction, names: Names, state: State) -> State | None:
        operands = instruction.operands
        at = int(isinstance(operands[0], Group))
        name = getattr(operands[at], "name", "")
        if name == "__assertfail":
            self.memory.faults.append(Fault(all_of(state.path), "an assertion may fail"))
            return None
        callee = self._module.functions.get(name)
        if callee is None or callee.body is None:
            called = "printf" if name == "vprintf" else syntax.plain_name(name)
            raise Unsupported(f"it calls {called if callee else 'a function by its address'}")
        targets, given = (
            x[0].items if x and isinstance(x[0], Group) else ()
            for x in (operands[:at], operands[at + 1 :])
        )
        pairs = zip(given, callee.parameters, strict=True)
        arguments = [self._get(x, variable.size, names, state) for x, variable in pairs]
        if name not in self._running:
            after, results = self._call(callee, arguments, state)
        elif any(x.op == "address" for x in arguments):
            raise Unsupported("it passes a pointer to itself")
        else:
            self.unbounded, after = True, state
            results = [unknown(8 * x.size) for x in callee.results]
        for target, result in zip(targets, results, strict=False):
            assert after
            self._put(target, result, names, after)
        return after

    def _get(self, operand: Operand, size: int, names: Names, state: State) -> Value:
        """An argument or a result, which is in a register or in a `.param` variable."""
        place = place_of(operand, names) if isinstance(operand, Name) else None
        if isinstance(place, Region):
            return self.memory.whole(state, place)
        return self._read(operand, f"b{8 * size}", names, state)

    def _put(self, operand: Operand, value: Value, names: Names, state: State) -> None:
        if isinstance(place := place_of(operand, names), Region):
            self.memory.fill(state, place, value)
        else:
            self._write(operand, value, False, names, state)

    def _read(
        self, operand: Operand, type_: str, names: Names, state: State, exactly: bool = True
    ) -> Value:
        bits = TYPE_BITS[type_]
        if isinstance(operand, Number):
            number = int(operand.value != 0) if bits == 1 else literal_bits(operand, type_)
            if number is None:
                raise Unsupported(f"{operand.value} is not a .{type_} constant")
            return constant(bits, number)
        if isinstance(operand, Group) and operand.kind == "{":
            part = f"b{bits // len(operand.items)}"
            return joined([self._read(x, part, names, state) for x in operand.items])
        if isinstance(operand, Name) and operand.name in self._specials:
            return resized(self._specials[operand.name], bits)
        _refuse_by_name(getattr(operand, "name", ""))
        place = place_of(operand, names)
        assert isinstance(operand, Name)
        if isinstance(place, Region):
            value = place.pointer()
        else:
            value = state.values.get(place) or state.values.setdefault(place, undefined(place.bits))
        value = resized(value, bits) if exactly else value
        return inverted(value) if operand.negated else binary("add", value, operand.offset)

    def _write(
        self, operand: Operand, value: Value, signed: bool, names: Names, state: State
    ) -> None:
        if isinstance(operand, Group) and operand.kind == "{":
            parts = pieces(value, value.bits // len(operand.items))
            for item, part in zip(operand.items, parts, strict=True):
                self._write(item, part, signed, names, state)
        elif operand != Name("_"):
            if not isinstance(place := place_of(operand, names), Register):
                raise Unsupported("an instruction writes to a variable's name")
            state.values[place] = resized(value, place.bits, signed)

    def _access(self, instruction: Instruction, signed: bool, names: Names, state: State) -> None:
        (*qualifiers, type_), line = instruction.modifiers, instruction.line
        data, where = instruction.operands[:: 1 if instruction.opcode == "ld" else -1]
        items = data.items if isinstance(data, Group) else (data,)
        if not (isinstance(where, Address) and where.base) or set(qualifiers) - _PLAIN_ACCESS:
            raise Unsupported(f"there is no rule for the access on line {line}")
        pointer = binary("add", self._read(where.base, "u64", names, state), where.offset)
        space = next((x for x in qualifiers if x in _SPACES), "")
        if instruction.opcode == "ld":
            size = TYPE_BITS[type_] * len(items) // 8
            self._write(
                data, self.memory.load(state, pointer, space, size, line), signed, names, state
            )
        else:
            value = joined([self._read(x, type_, names, state) for x in items])
            self.memory.store(state, pointer, space, value, line)


def _converted(pointer: Value, modifiers: tuple[str, ...]) -> Value:
    """Between a generic address and one in a state space."""
    if pointer.op == "select":
        condition, *sides = pointer.operands
        return select(condition, *(_converted(x, modifiers) for x in sides))
    if pointer.op != "address":
        return pointer
    region, generic = pointer.detail
    if region.space not in modifiers or region.space != "global" and generic != ("to" in modifiers):
        raise Unsupported(f"it converts the address of {region.name} to another state space")
    return address(View(region, region.space == "global" or not generic), pointer.operands[0])
