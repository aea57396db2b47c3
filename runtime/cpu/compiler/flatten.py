"""Turns a kernel and the functions that it calls into one list of steps.

Calls are inlined. A recursive call saves registers in local memory and jumps back to the copy that
is already there. Parameters of functions live in local memory.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ....grammar.ptx import syntax
from ....grammar.ptx.syntax import (
    TYPE_BITS,
    Function,
    Group,
    Instruction,
    Name,
    Number,
    PtxError,
    Variable,
)
from ...parameters import lay_out_parameters
from ..native.layout import padded
from .names import Declared, Names
from .steps import FRAME, FlatKernel, Memory, Operand, Place, Register, Several, Step, Symbol, walk
from .variables import function_address, inner_name

MAX_STEPS = 200_000
MAX_DEPTH = 150  # scopes and calls together
MAX_LOCAL_BYTES = 512 << 10
_COLLECTIVES = {"shfl", "vote", "match", "redux"}
_CONTROL = {"call", "ret", "exit", "brx", "bar", "barrier"} | _COLLECTIVES
_BUILT_IN = {"vprintf": "printf", "__assertfail": "assert"}

_Place = Register | Several | Declared
_Slot = _Place | Number  # an argument, parameter or result of a call


@dataclass
class _Copy:
    """One inlined copy of a function."""

    function: Function
    names: Names
    entry: Place
    exit: Place
    caller: Register  # an index into `returns`
    returns: list[Place]
    registers: dict[Register, None] = field(default_factory=dict)

    def slots(self, variables: list[Variable]) -> list[_Place]:
        found = [self.names.find(variable.name) for variable in variables]
        return [slot for slot in found if isinstance(slot, _Place)]


class Flattener:
    def __init__(self, module: syntax.Module, symbols: dict[str, Symbol]) -> None:
        self.module, self.kernel, self._symbols = module, FlatKernel(), symbols
        self._numbers = itertools.count()
        self._stack: list[_Copy] = []
        self._depth = 0
        self.inlined: set[str] = set()
        self._saves: dict[Place, tuple[list[_Copy], Place, int]] = {}
        self._outermost = Names(None, "")
        for variable in module.variables:
            if variable.name in symbols:
                self._outermost.memory[variable.name] = Declared(variable, symbols[variable.name])
        for name in module.functions:
            symbol = Symbol("function", function_address(module, name))
            self._outermost.declare(Variable(name, "function", "b64", 0), symbol)

    def flatten(self, entry: Function) -> FlatKernel:
        used = _names_used(self.module, entry)
        for variable in self.module.variables:
            if variable.space in ("shared", "local") and variable.name in used:
                self._declare(self._outermost, variable)
        copy = self._copy(entry)
        parameters = lay_out_parameters(entry) if entry.is_entry else ()
        for variable, parameter in zip(entry.parameters, parameters, strict=False):
            copy.names.declare(variable, Symbol("param", parameter.offset))
        self._add("mov.b32", entry.line, FRAME, Number(0))
        self._body(copy)
        self._add("exit", entry.line)
        self._insert_saves()
        self.kernel.frame_bytes = padded(
            self.kernel.frame_bytes, 32 if self.kernel.recursive else 1
        )
        for declared in self._outermost.memory.values():
            if declared.symbol.space == "dynamic":
                alignment = max(16, declared.variable.align)
                self.kernel.static_shared_bytes = padded(self.kernel.static_shared_bytes, alignment)
        return self.kernel

    def _place(self) -> Place:
        return Place(f"place {next(self._numbers)}")

    def _temporary(self, bits: int) -> Register:
        return Register(f"temporary {next(self._numbers)}", bits)

    def _add(self, name: str, line: int, *operands: Operand, guard: Register | None = None) -> None:
        opcode, *modifiers = name.split(".")
        self._append(Step(opcode, tuple(modifiers), operands, line, guard))

    def _append(self, step: Step) -> None:
        if len(self.kernel.body) >= MAX_STEPS:
            raise step.error(f"with its calls the kernel passes {MAX_STEPS:,} instructions")
        self.kernel.body.append(step)
        if self._stack:
            self._stack[-1].registers.update(dict.fromkeys(step.writes))

    def _local(self, size: int, alignment: int, line: int) -> Symbol:
        offset = padded(self.kernel.frame_bytes, alignment)
        self.kernel.frame_bytes = offset + size
        if self.kernel.frame_bytes > MAX_LOCAL_BYTES:
            raise PtxError(f"a thread needs more than {MAX_LOCAL_BYTES:,} bytes of .local", line)
        return Symbol("local", offset)

    def _declare(self, names: Names, variable: Variable) -> None:
        symbol = None
        if variable.space in ("local", "param"):
            symbol = self._local(variable.size, max(variable.align, 8), variable.line)
        elif variable.space == "shared" and variable.external:
            symbol = Symbol("dynamic")
        elif variable.space == "shared":
            symbol = self._shared(variable)
        elif variable.space != "reg":
            names.declare(variable, self._symbols[inner_name(variable)])
            return
        if variable.initial is not None:
            raise PtxError(f".{variable.space} variables cannot have a value", variable.line)
        names.declare(variable, symbol)

    def _shared(self, variable: Variable) -> Symbol:
        key = f"shared {id(variable)}"  # All copies of a function share its shared variables.
        if key not in self._outermost.memory:
            offset = padded(self.kernel.static_shared_bytes, variable.align)
            self.kernel.static_shared_bytes = offset + variable.size
            self._outermost.memory[key] = Declared(variable, Symbol("shared", offset))
        return self._outermost.memory[key].symbol

    def _copy(self, function: Function) -> _Copy:
        names = Names(self._outermost, f"{next(self._numbers)}:")
        caller = self._temporary(32)
        copy = _Copy(function, names, self._place(), self._place(), caller, [self._place()])
        copy.registers[caller] = None
        for variable in [] if function.is_entry else function.parameters + function.results:
            self._declare(names, variable)
        parts = (x for slot in copy.slots(function.parameters) for x, _ in _parts(slot))
        copy.registers.update({x: None for x in parts if isinstance(x, Register)})
        return copy

    def _body(self, copy: _Copy) -> None:
        assert copy.function.body is not None
        self._stack.append(copy)
        self.inlined.add(copy.function.name)
        self.kernel.body.append(copy.entry)
        self._scope(copy.function.body, copy.names, copy.function.line)
        self.kernel.body.append(copy.exit)
        if len(copy.returns) > 1:
            self._add("brx.idx", copy.function.line, copy.caller, *copy.returns)
            self.kernel.body.append(copy.returns[0])
        self._stack.pop()

    def _scope(self, scope: syntax.Scope, parent: Names, line: int) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise PtxError(f"calls and scopes nest deeper than the limit of {MAX_DEPTH}", line)
        names = Names(parent, f"{next(self._numbers)}:")
        for label in (x for x in scope.statements if isinstance(x, syntax.Label)):
            if names.labels.setdefault(label.name, label) is not label:
                raise PtxError(f"the label {label.name} is defined twice", label.line)
        for statement in scope.statements:
            if isinstance(statement, syntax.Scope):
                self._scope(statement, names, line)
            elif isinstance(statement, Variable):
                self._declare(names, statement)
            elif isinstance(statement, syntax.Label):
                self.kernel.body.append(Place(names.prefix + statement.name))
            else:
                self._instruction(statement, names)
        self._depth -= 1

    def _instruction(self, instruction: Instruction, names: Names) -> None:
        opcode, line = instruction.opcode, instruction.line
        guard = instruction.guard and names.resolve(instruction.guard, line)
        step = Step(opcode, instruction.modifiers, (), line, used_bytes=instruction.used_bytes)
        if guard is not None and not (isinstance(guard, Register) and guard.bits == 1):
            raise step.error("its guard is not a declared predicate")
        if opcode not in _CONTROL:
            operands = tuple(names.resolve(operand, line) for operand in instruction.operands)
            self._append(replace(step, operands=operands, guard=guard))
            return
        skipped = self._place()
        if guard:
            self._add("bra", line, skipped, guard=replace(guard, negated=not guard.negated))
        if opcode in ("call", "ret", "exit") and set(step.modifiers) - {"uni"}:
            raise step.error("unknown modifier")
        if opcode == "call":
            self._call(instruction, names, step)
        elif opcode in ("ret", "exit"):
            if instruction.operands:
                raise step.error("takes no operands")
            self._add("bra", line, self._stack[-1 if opcode == "ret" else 0].exit)
        elif opcode == "barrier" and "cluster" in step.modifiers and not instruction.operands:
            self._cluster_barrier(step)
        elif opcode == "brx" and len(instruction.operands) == 2:
            index, table = instruction.operands
            labels = names.targets(table.name if isinstance(table, Name) else "", line)
            places = [names.resolve(Name(label), line) for label in labels]
            self._append(replace(step, operands=(names.resolve(index, line), *places)))
        else:
            operands = tuple(names.resolve(operand, line) for operand in instruction.operands)
            for part in _split_wait(replace(step, operands=operands)):
                self._append(part)
        if guard:
            self.kernel.body.append(skipped)

    def _cluster_barrier(self, step: Step) -> None:
        """Its wait polls, so that the other blocks get their turns."""
        words = tuple(word for word in step.modifiers if word not in ("cluster", "arrive", "wait"))
        if "arrive" in step.modifiers:
            self._append(Step("cluster.arrive", words, (), step.line))
            return
        again, is_complete = self._place(), self._temporary(1)
        self.kernel.body.append(again)
        self._append(Step("cluster.test", words, (is_complete,), step.line))
        self._add("bra", step.line, again, guard=replace(is_complete, negated=True))

    def _call(self, instruction: Instruction, names: Names, step: Step) -> None:
        operands, line = list(instruction.operands), step.line

        def take_list() -> list[_Slot]:
            group = operands[0] if operands else None
            if not isinstance(group, Group):
                return []
            del operands[0]
            slots = [names.find(x.name) if isinstance(x, Name) else x for x in group.items]
            if not all(isinstance(slot, _Slot) for slot in slots):
                raise step.error("an argument or result is not declared")
            return [slot for slot in slots if isinstance(slot, _Slot)]

        results = take_list()
        callee = operands.pop(0) if operands else None
        arguments = take_list()
        if not isinstance(callee, Name):
            raise step.error("expected the name of a function")
        pointer = names.find(callee.name)
        if not isinstance(pointer, Register):
            self._call_function(callee.name, results, arguments, step)
            return
        done = self._place()
        for name, function in self.module.functions.items():
            if function.body and not function.is_entry and _fits(function, results, arguments):
                other, differs = self._place(), self._temporary(1)
                address = Number(function_address(self.module, name))
                self._add(f"setp.ne.b{pointer.bits}", line, differs, pointer, address)
                self._add("bra", line, other, guard=differs)
                self._call_function(name, results, arguments, step)
                self._add("bra", line, done)
                self.kernel.body.append(other)
        self._add("trap.target", line)
        self.kernel.body.append(done)

    def _call_function(
        self, name: str, results: list[_Slot], arguments: list[_Slot], step: Step
    ) -> None:
        function, line = self.module.functions.get(name), step.line
        if function is None or function.is_entry or not (function.body or name in _BUILT_IN):
            raise step.error(f"{name} is not a function defined in this module")
        if not _fits(function, results, arguments):
            raise step.error(f"the arguments or results do not fit {name}")
        widths = (TYPE_BITS[x.type] * (x.space == "reg") for x in function.parameters)
        values = [self._fetch(slot, line, x) for slot, x in zip(arguments, widths, strict=True)]
        if function.body is None:
            count = [self._temporary(32) for _ in results]
            self._add(_BUILT_IN[name], line, *count, *[x for parts in values for x in parts])
            self._deliver(results, [[x] for x in count], line)
            return
        active = next((copy for copy in self._stack if copy.function is function), None)
        copy = active or self._copy(function)
        save, restore = self._place(), self._place()
        if active:
            self.kernel.recursive = True
            self._saves[save] = (self._stack[self._stack.index(active) :], restore, line)
            self.kernel.body.append(save)
            self._add("add.u32", line, FRAME, FRAME, Symbol("frame size"))
            copy.returns.append(self._place())
        self._deliver(copy.slots(function.parameters), values, line)
        self._add("mov.b32", line, copy.caller, Number(len(copy.returns) - 1))
        if active:
            self._add("bra", line, copy.entry)
            self.kernel.body.append(copy.returns[-1])
        else:
            self._body(copy)
        pairs = zip(copy.slots(function.results), results, strict=True)
        values = [self._fetch(slot, line, _register_bits(target)) for slot, target in pairs]
        if active:
            self._add("sub.u32", line, FRAME, FRAME, Symbol("frame size"))
            self.kernel.body.append(restore)
        self._deliver(results, values, line)

    def _fetch(self, slot: _Slot, line: int, width: int) -> list[Register | Number]:
        """Copies a slot into fresh registers, which no save or restore touches."""
        if isinstance(slot, Number):
            return [slot]
        parts: list[Register | Number] = []
        for source, bits in _parts(slot, width):
            parts.append(part := self._temporary(bits))
            opcode = "ld.local" if isinstance(source, Memory) else "mov"
            self._add(f"{opcode}.{_type(bits)}", line, part, source)
            self._stack[-1].registers.pop(part)
        return parts

    def _deliver(
        self, slots: Sequence[_Slot], values: list[list[Register | Number]], line: int
    ) -> None:
        for slot, parts in zip(slots, values, strict=True):
            if isinstance(slot, Number):
                raise PtxError("call: a result cannot be a constant", line)
            width = _register_bits(parts[0]) if parts else 0
            for (target, bits), part in zip(_parts(slot, width), parts, strict=False):
                opcode = "st.local" if isinstance(target, Memory) else "mov"
                self._add(f"{opcode}.{_type(bits)}", line, target, part)

    def _insert_saves(self) -> None:
        """Now that all registers of the recursive functions are known, saves and restores them."""
        inserted: dict[Step | Place, list[Step]] = {}
        for save, (copies, restore, line) in self._saves.items():
            inserted[save], inserted[restore] = [], []
            for register in (x for copy in copies for x in copy.registers if x != FRAME):
                home = Memory(self._local(8, 8, line))
                word = self._temporary(32) if register.bits == 1 else register
                store = [Step("st", ("local", _type(word.bits)), (home, word), line)]
                load = [Step("ld", ("local", _type(word.bits)), (word, home), line)]
                if register.bits == 1:
                    one, zero = Number(1), Number(0)
                    store.insert(0, Step("selp", ("b32",), (word, one, zero, register), line))
                    load.append(Step("setp", ("ne", "b32"), (register, word, zero), line))
                inserted[save] += store
                inserted[restore] += load
        self.kernel.body = [x for item in self.kernel.body for x in inserted.get(item, [item])]


def _type(bits: int) -> str:
    return "pred" if bits == 1 else f"b{bits}"


def _register_bits(slot: _Slot) -> int:
    """Of a register, or of each one in a vector. It is 0 for anything else."""
    first = slot.items[0] if isinstance(slot, Several) else slot
    return first.bits if isinstance(first, Register) else 0


def _parts(slot: _Place, bits: int = 0) -> Iterator[tuple[Register | Memory, int]]:
    """Memory is cut into parts of `bits`, to suit the registers on the call's other side."""
    if not isinstance(slot, Declared):
        yield from ((x, x.bits) for x in walk(slot) if isinstance(x, Register))
        return
    size = slot.variable.size
    width = bits // 8 or min(8, size & -size) or 1
    for offset in range(0, size, width):
        yield Memory(slot.symbol, offset), 8 * width


def _fits(function: Function, results: list[_Slot], arguments: list[_Slot]) -> bool:
    def fits(variable: Variable, slot: _Slot) -> bool:
        if isinstance(slot, Number):
            return variable.vector == 1
        sizes = [max(1, bits // 8) for _, bits in _parts(slot)]
        in_registers = variable.space == "reg" and not isinstance(slot, Declared)
        return sum(sizes) == variable.size and (not in_registers or len(sizes) == variable.vector)

    return (
        len(function.results) == len(results)
        and len(function.parameters) == len(arguments)
        and all(map(fits, function.results + function.parameters, results + arguments))
    )


def _split_wait(step: Step) -> list[Step]:
    """Separates the waiting in a barrier or collective from what the lanes do once it is over."""
    operands, modifiers = step.operands, step.modifiers
    if not operands or step.opcode == "brx":
        raise step.error("wrong number of operands")
    if step.opcode in _COLLECTIVES:
        if "sync" not in modifiers or len(operands) < 3:
            raise step.error("needs .sync, a result, a value and a member mask")
        return [Step("warp.meet", (), (operands[-1], operands[1]), step.line), step]
    if modifiers == ("warp", "sync") and len(operands) == 1:
        return [Step(name, (), operands, step.line) for name in ("warp.meet", "warp.synced")]
    modifiers += ("aligned",) * (step.opcode == "bar")
    if "red" not in modifiers:
        return [Step("bar", modifiers, operands, step.line)]
    kept = tuple(word for word in modifiers if word in ("red", "cta", "aligned"))
    reduction = tuple(word for word in modifiers if word not in kept)
    return [
        Step("bar", kept, operands[1:], step.line),
        Step("bar.red", reduction, operands[:1], step.line),
    ]


def _names_used(module: syntax.Module, entry: Function) -> set[str]:
    """Every name in a kernel or in any function, to keep other kernels' shared variables out."""
    names: set[str] = set()
    functions = (f for f in module.functions.values() if f is entry or not f.is_entry)
    pending: list[object] = [x for f in functions if f.body for x in f.body.walk()]
    while pending:
        match pending.pop():
            case Instruction(operands=items) | Group(items=items):
                pending += items
            case syntax.Address(base):
                pending.append(base)
            case Name(name):
                names.add(name)
    return names
