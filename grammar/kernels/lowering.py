"""From a kernel to PTX for given sizes. Guards that always hold at those sizes are left out."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from string import Template
from typing import NamedTuple

from ..lowering import SCRATCH, header
from ..table import OLDEST_ARCH
from .checks import block_size, check, largest
from .parsing import OPCODES
from .program import (
    BARRIER,
    GRID,
    LOADS,
    SPREAD,
    THREAD,
    UNROLLED,
    VECTOR,
    Affine,
    Body,
    Kernel,
    Loop,
    Place,
    Shapes,
    Statement,
)

ENTRY, _PLAIN_BLOCK = "kernel", 256


class Lowered(NamedTuple):
    """PTX whose entry `kernel` takes 16-byte aligned pointers to the inputs, then the outputs."""

    ptx: str
    grid: int
    block: int


@dataclass
class _Scope:
    counts: dict[str, int] = field(default_factory=dict)  # of the indices that are in registers
    fixed: dict[str, int] = field(default_factory=dict)  # the values of the unrolled ones
    computed: dict[object, str] = field(default_factory=dict)
    predicate: str = ""

    def within(self, counts: Mapping[str, int], predicate: str = "") -> "_Scope":
        return _Scope(
            {**self.counts, **counts}, self.fixed, dict(self.computed), predicate or self.predicate
        )

    def at(self, index: str, value: int) -> "_Scope":
        return _Scope(self.counts, self.fixed | {index: value}, self.computed, self.predicate)


class _Writer:
    def __init__(self, kernel: Kernel, shapes: Shapes, sizes: Mapping[str, int]) -> None:
        self.sizes, self.threads, self.lines = sizes, block_size(kernel, sizes), []
        self.arrays = {False: shapes.arrays, True: dict(kernel.shared)}
        self.made = dict.fromkeys("tapl", 0)  # words, addresses, predicates and labels
        self.floats: dict[Place, str] = {}

    def new(self, kind: str, instruction: str = "", *operands: object) -> str:
        name, self.made[kind] = f"%{kind}_{self.made[kind]}", self.made[kind] + 1
        self.lines += [f"{instruction} {', '.join(map(str, (name, *operands)))};"] * bool(
            instruction
        )
        return name

    def decode(self, number: str, loops: list[Loop]) -> dict[str, int]:
        """Sets the loops' indices from one number, the innermost fastest."""
        for loop in reversed(loops):
            self.lines.append(f"rem.u32 %{loop.index}, {number}, {loop.count(self.sizes)};")
            number = self.new("t", "div.u32", number, loop.count(self.sizes))
        return {loop.index: loop.count(self.sizes) for loop in loops}

    def body(self, body: Body, scope: _Scope) -> None:
        for item in body:
            if isinstance(item, Statement):
                self.statement(item, scope)
            elif item.kind in UNROLLED:
                width = self.vector_width(item, scope)
                for value in range(0, item.count(self.sizes), width):
                    lanes = [scope.at(item.index, value + n) for n in range(width)]
                    if width > 1 and isinstance(first := item.body[0], Statement):
                        self.access(first, *lanes)
                    else:
                        self.body(item.body, lanes[0])
            elif item.kind == SPREAD:
                self.spread(item, scope)
            else:
                label, index, count = self.new("l")[1:], f"%{item.index}", item.count(self.sizes)
                self.lines += [f"mov.u32 {index}, 0;", f"{label}:"]
                self.body(item.body, scope.within({item.index: count}))
                self.lines.append(f"add.u32 {index}, {index}, 1;")
                more = self.new("p", "setp.lt.u32", index, count)
                self.lines.append(f"@{more} bra.uni {label};")

    def spread(self, loop: Loop, scope: _Scope) -> None:
        loops = [loop]
        while (
            len(inner := loops[-1].body) == 1
            and isinstance(inner[0], Loop)
            and inner[0].kind == SPREAD
        ):
            loops.append(inner[0])
        total = math.prod(x.count(self.sizes) for x in loops)
        for start in range(0, total, self.threads):
            number, predicate = self.new("t", "add.u32", "%thread", start), ""
            if start + self.threads > total:
                predicate = self.below(number, total, scope.predicate)
            self.body(loops[-1].body, scope.within(self.decode(number, loops), predicate))

    def below(self, value: str, limit: int, also: str) -> str:
        return self.new(
            "p", f"setp.lt{'.and' * bool(also)}.s32", value, limit, *[also] * bool(also)
        )

    def value(self, affine: Affine, scope: _Scope) -> str:
        """Without its constant."""
        if affine.terms not in scope.computed:
            total = self.new("t", "mov.u32", 0)
            for name, factor in affine.terms:
                total = self.new("t", "mad.lo.u32", f"%{name}", factor % 2**32, total)
            scope.computed[affine.terms] = total
        return scope.computed[affine.terms]

    def open_guards(self, statement: Statement, scope: _Scope) -> list[tuple[Affine, int]]:
        guards = (
            (x.given(scope.fixed).given(self.sizes), limit.given(self.sizes).constant)
            for x, limit in statement.guards
        )
        return [(value, limit) for value, limit in guards if largest(value, scope.counts) >= limit]

    def guard(self, statement: Statement, scope: _Scope) -> str:
        predicate = scope.predicate
        for value, limit in self.open_guards(statement, scope):
            if (key := (value, limit, predicate)) not in scope.computed:
                scope.computed[key] = self.below(
                    self.value(value, scope), limit - value.constant, predicate
                )
            predicate = scope.computed[key]
        return f"@{predicate} " * bool(predicate)

    def offset(self, statement: Statement) -> Affine:
        """In elements, from the start of the array."""
        element, total = statement.element, Affine()
        assert element
        axes = self.arrays[statement.opcode[2] == "S"][element.name]
        for subscript, axis in zip(element.subscripts, axes, strict=True):
            total = total * axis.given(self.sizes).constant + subscript.given(self.sizes)
        return total

    def vector_width(self, loop: Loop, scope: _Scope) -> int:
        """Of the widest aligned access that does the work of neighbouring iterations."""
        item = loop.body[0] if len(loop.body) == 1 else None
        if loop.kind != VECTOR or not isinstance(item, Statement) or not item.element:
            return 1
        count, offset = loop.count(self.sizes), self.offset(item).given(scope.fixed)
        guards = self.open_guards(item, scope.within({loop.index: count}))
        # A guard that cannot change within an aligned vector holds for all of it or for none.
        aligned = [offset, *(x + Affine((), limit) for x, limit in guards if x[loop.index])]
        register = item.written or item.read[0]
        if any(x[loop.index] != 1 for x in aligned) or not register.mentions(loop.index):
            return 1
        others = [factor for x in aligned for name, factor in x.terms if name != loop.index]
        limits = [limit for x, limit in guards if x[loop.index]]
        return math.gcd(4, count, *(x.constant for x in aligned), *others, *limits)

    def register(self, operand: Place | float, scope: _Scope) -> str:
        if not isinstance(operand, Place):
            rounded = operand if abs(operand) < 3.4028235e38 else math.copysign(math.inf, operand)
            return self.new("t", "mov.b32", "0x" + struct.pack(">f", rounded).hex())
        place = Place(operand.name, tuple(x.given(scope.fixed) for x in operand.subscripts))
        return self.floats.setdefault(place, f"%f{len(self.floats)}")

    def access(self, statement: Statement, *lanes: _Scope) -> None:
        scope, element, shared = lanes[0], statement.element, statement.opcode[2] == "S"
        assert element
        offset, guard = self.offset(statement).given(scope.fixed), self.guard(statement, scope)
        if (key := (shared, element.name, offset.terms)) not in scope.computed:
            index = self.value(offset, scope)
            if shared:
                start = self.new("t", "mov.u32", f"shared_{element.name}")
                scope.computed[key] = self.new("t", "mad.lo.u32", index, 4, start)
            else:
                scope.computed[key] = self.new(
                    "a", "mad.wide.u32", index, 4, f"%array_{element.name}"
                )
        address = f"[{scope.computed[key]}+{4 * offset.constant}]"
        registers = ", ".join(
            self.register(statement.written or statement.read[0], x) for x in lanes
        )
        registers, vector = (
            (f"{{{registers}}}", f".v{len(lanes)}") if lanes[1:] else (registers, "")
        )
        space = "shared" if shared else "global.nc" if statement.opcode in LOADS else "global"
        if statement.opcode in LOADS:
            self.lines.append(f"{guard}ld.{space}{vector}.b32 {registers}, {address};")
        else:
            self.lines.append(f"{guard}st.{space}{vector}.b32 {address}, {registers};")

    def statement(self, statement: Statement, scope: _Scope) -> None:
        if statement.opcode == BARRIER:
            self.lines.append("bar.sync 0;")
        elif statement.element:
            self.access(statement, scope)
        else:
            row, guard = OPCODES[statement.opcode], self.guard(statement, scope)
            names = (self.register(x, scope) for x in statement.operands)
            text = Template(row.ptx).substitute(
                dict(zip(("d", *row.placeholders), names, strict=True))
            )
            self.lines += [f"{guard}{part.strip()};" for part in text.split(";") if part.strip()]


def lower_kernel(kernel: Kernel, shapes: Shapes, sizes: Mapping[str, int]) -> Lowered:
    """Checks a kernel, and lowers it to PTX for these sizes."""
    check(kernel, shapes, sizes)
    writer, bound = _Writer(kernel, shapes, sizes), kernel.bound
    across, within = ([loop for loop in bound if loop.kind == kind] for kind in (GRID, THREAD))
    grid, block, number = math.prod(x.count(sizes) for x in across), writer.threads, "%block"
    if not block:  # Then the grid's coordinates count threads, and not blocks.
        number = writer.new("t", "mad.lo.u32", "%block", _PLAIN_BLOCK, "%thread")
        beyond = writer.new("p", "setp.ge.u32", number, grid)
        writer.lines.append(f"@{beyond} ret;")
        grid, block = -(-grid // _PLAIN_BLOCK), _PLAIN_BLOCK
    counts = writer.decode(number, across) | writer.decode("%thread", within)
    writer.body(bound[-1].body if bound else kernel.body, _Scope(counts))

    made, arrays = writer.made, shapes.arrays
    words = ["%thread", "%block", *sorted({f"%{loop.index}" for loop in kernel.loops})]
    shared = {x.name: math.prod(axis.constant for axis in x.subscripts) for x in kernel.shared}
    lines = [
        *(f".shared .align 16 .b32 shared_{name}[{size or 1}];" for name, size in shared.items()),
        f".reg .b32 {', '.join(words)}, %t_<{made['t'] + 1}>, %f<{len(writer.floats) + 1}>;",
        f".reg .b64 {', '.join(f'%array_{name}' for name in arrays)}, %a_<{made['a'] + 1}>;",
        f".reg .pred %p_<{made['p'] + 1}>; {SCRATCH}",
        *(f"ld.param.u64 %array_{name}, [pointer_{name}];" for name in arrays),
        "mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x;",
        *writer.lines,
        "ret;",
    ]
    arch = max(
        OLDEST_ARCH, *(OPCODES[x.opcode].arch for x in kernel.statements if x.opcode in OPCODES), 0
    )
    parameters = ", ".join(f".param .u64 pointer_{name}" for name in arrays)
    text = "".join(f"    {line}\n" for line in lines)
    about = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    return Lowered(
        f"// grid: {grid}, block: {block}\n// {about}\n{header(arch)}\n"
        f".visible .entry {ENTRY}({parameters})\n.maxntid {block}\n{{\n{text}}}\n",
        grid,
        block,
    )
