"""From a kernel to PTX for given sizes. Guards that always hold at those sizes are left out."""

import functools
import json
import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

from ..lowering import SCRATCH
from ..program import SassError
from .checks import check
from .collectives import CLUSTER_ARRIVAL, Collectives
from .declared import check_declared, nested
from .entries import ENTRY as ENTRY
from .entries import FAILURE, MAX_STATIC_BYTES, Entry, Lowered
from .memory import Memory
from .numbers import Resizing
from .opcodes import MORE_SCRATCH, OPCODES
from .program import (
    ADDRESSES,
    ASSERT,
    BARRIER,
    CLUSTER,
    COPY,
    EXIT,
    GLOBAL,
    GRID,
    REDUCE,
    REGISTERS,
    SCAN,
    SLOT,
    SPLIT,
    SPREAD,
    THREAD,
    UNROLLED,
    USE,
    Affine,
    Body,
    Kernel,
    Loop,
    Place,
    Shapes,
    Statement,
)
from .routines import ALONE, Placement, Routine
from .writer import Scope, Writer

Routines = Mapping[str, Callable[..., Routine]]
_PLAIN_BLOCK = 256
_ON_SIZES = re.compile("[IL]?(ADD|SUB|MUL|DIV|REM|MIN|MAX|SETP|MOV|SEL)")  # and not on bits


def _is_divisor(operand: object) -> TypeGuard[int]:
    """Whether a multiplication and a shift can divide by it."""
    return isinstance(operand, int) and 1 < operand < 2**31


class _Lowering(Writer):
    def __init__(
        self,
        kernel: Kernel,
        shapes: Shapes,
        sizes: Mapping[str, int],
        arch: int | None,
        routines: Routines,
        at: Placement,
        resizing: Resizing | None,
    ) -> None:
        super().__init__(kernel, sizes, arch, at, resizing)
        self.memory, self.collectives = Memory(self, shapes.arrays), Collectives(self)
        self._routines, self._card, self.used = routines, arch or 90, list[Routine]()
        self.is_for_hopper = False
        for name, axes in kernel.shared:
            self.shared[name] = 4 * (math.prod(axis.constant for axis in axes) or 1)

    def body(self, body: Body, scope: Scope) -> None:
        slots: list[Loop] = []
        for item in body:
            if isinstance(item, Statement) and item.family == USE:
                self.use(item, slots, scope)
                slots = []
            elif isinstance(item, Statement):
                self.statement(item, scope)
            elif item.kind == SLOT:
                slots.append(item)
            elif item.kind == SPLIT:
                inner = scope.within(self.decode("%thread", nest := nested(item)))
                self.body(nest[-1].body, replace(inner, threads=tuple(nest)))
            elif item.kind in UNROLLED:
                self.unrolled(item, scope)
            elif item.kind == SPREAD:
                self.spread(item, scope)
            else:
                label, index, count = self.new("l")[1:], f"%{item.index}", item.count(self.sizes)
                self.lines += [f"mov.u32 {index}, 0;", f"{label}:"]
                self.body(item.body, scope.within({item.index: count}))
                self.lines.append(f"add.u32 {index}, {index}, 1;")
                more = self.new("p", "setp.lt.u32", index, self.numbers.operand(count))
                self.lines.append(f"@{more} bra.uni {label};")
        if slots:
            raise SassError(f"no USE follows the slot over {slots[0].index}")

    def use(self, statement: Statement, slots: list[Loop], scope: Scope) -> None:
        """Hand-written PTX, with the slots that stand before the statement."""
        settings, *sums = statement.operands
        if statement.operation not in self._routines:
            raise SassError(f"there is no routine {statement.operation!r}")
        operands = []
        for number, total in enumerate(x for x in sums if isinstance(x, Affine)):
            if self.resizing and not self.is_on_chip(total):
                total = self.resized(total, scope, (id(statement), number))
            total = total.given(scope.fixed)
            operands.append(self.new("t", "add.u32", self.value(total, scope), total.constant))
        fillers = [functools.partial(self._filled, nested(x), scope) for x in slots]
        try:
            routine = self._routines[statement.operation](**json.loads(str(settings)))
            text = routine.ptx(self._card, operands, fillers, self.at)
        except (TypeError, ValueError) as error:
            raise SassError(f"{statement.opcode}: {error}") from None
        if guard := self.predicate(statement, scope):
            skipped = self.new("l")[1:]
            text = f"@!{guard} bra {skipped};\n{text}\n{skipped}:"
        self.lines += [x.strip() for x in text.splitlines() if x.strip()]
        needs = routine.needs(self._card)
        self.needed_arch = max(self.needed_arch, int(needs.rstrip("a") or 0))
        self.is_for_hopper |= needs == "90a"
        self.used.append(routine)

    def _filled(self, nest: list[Loop], scope: Scope, *indices: str) -> str:
        outer = self.lines
        self.lines = [f"mov.u32 %{x.index}, {y};" for x, y in zip(nest, indices, strict=True)]
        self.body(nest[-1].body, scope.within({x.index: x.count({}) for x in nest}))
        inner, self.lines = self.lines, outer
        return "\n".join(inner)

    def unrolled(self, loop: Loop, scope: Scope) -> None:
        """A statement that is alone in the loop may do several of its rounds at once."""
        count, width = loop.count(self.sizes), self.memory.vector_width(loop, scope)
        only = loop.body[0] if len(loop.body) == 1 else None
        if isinstance(only, Statement) and only.family in (REDUCE, SCAN):
            width = count if only.places[0].mentions(loop.index) else 1
        for value in range(0, count, width):
            lanes = [scope.at(loop.index, value + n) for n in range(width)]
            if isinstance(only, Statement) and only.family != USE:
                self.statement(only, *lanes)
            else:
                self.body(loop.body, lanes[0])

    def spread(self, loop: Loop, scope: Scope) -> None:
        loops = nested(loop)
        total = math.prod(x.count(self.sizes) for x in loops)
        for start in range(0, total, self.threads):
            number, predicate = self.new("t", "add.u32", "%thread", start), ""
            if start + self.threads > total:
                predicate = self.below(number, total, scope.predicate)
            self.body(loops[-1].body, scope.within(self.decode(number, loops), predicate))

    def _operand(self, operand: Any, scope: Scope, type: str, place: Hashable) -> str:
        """With a `place`, a whole number may be a size."""
        if place and type in "il" and not isinstance(operand, Place) and 0 < abs(operand) < 2**31:
            if (number := self.numbers.operand(operand, place)).startswith("%"):
                return self.in_width(number, type == "l")
        return self.register(operand, scope, type)

    def _sum(self, total: Affine, scope: Scope, place: Hashable, grows: bool) -> Affine:
        """For this round of the unrolled loops, with its sizes taken from the parameter."""
        if grows:
            return self.resized(total, scope, place)
        if self.resizing and total.constant < -1 and total.given(scope.fixed).terms == total.terms:
            # A bounds check subtracts a size from a thread's place.
            return Affine(total.terms) + self.resized(Affine((), total.constant), scope, place)
        return total.given(scope.fixed)

    def statement(self, statement: Statement, scope: Scope, *more: Scope) -> None:
        opcode, operands = statement.opcode, statement.operands
        if written := statement.written:
            self.writes[written.name] += 1
        grows = bool(written) and written.name in self.growing
        if opcode == "IQUO" and _is_divisor(divisor := operands[2]) and not statement.predicate:
            result, number = (self.register(x, scope, "i") for x in operands[:2])
            self.quotient(result, number, divisor, grows, written)
        elif opcode in OPCODES:
            guard, types = self.guard(statement, scope), OPCODES[opcode].types
            place = grows and _ON_SIZES.fullmatch(statement.family) and written
            names = [
                self._operand(x, scope, y, place) for x, y in zip(operands, types, strict=True)
            ]
            self.instruction(opcode, *names, guard=guard)
        elif opcode == BARRIER:
            self.lines.append(self.at.barrier)
        elif opcode in ADDRESSES:
            assert isinstance(operands[1], Affine)
            total, wide = self._sum(operands[1], scope, written, grows), opcode != "LEA"
            result, bits = self.register(operands[0], scope, "il"[wide]), 32 << wide
            value, guard = self.value(total, scope, wide), self.guard(statement, scope)
            self.lines.append(f"{guard}add.u{bits} {result}, {value}, {total.constant % 2**bits};")
        elif opcode == ASSERT:
            failed = self.new("p", "not.pred", self.register(operands[0], scope, "p"))
            if applies := self.predicate(statement, scope):
                failed = self.new("p", "and.pred", failed, applies)
            self.lines.append(f"@{failed} bra failed;")
        elif opcode == EXIT:
            self.lines.append(f"@{self.register(operands[0], scope, 'p')} ret;")
        elif opcode == COPY:
            self.memory.copy(statement, scope)
        elif statement.element:
            self.memory.access(statement, scope, *more)
        else:
            self.collectives.write(statement, [scope, *more])


def lower_kernel(
    kernel: Kernel,
    shapes: Shapes | None = None,
    sizes: Mapping[str, int] | None = None,
    arch: int | None = None,
    routines: Routines | None = None,
) -> Lowered:
    """Checks a kernel, and lowers it to PTX for a task's shapes and sizes, or for its own arrays.

    An instruction that a card of `arch` lacks becomes several that it has, where there are such.
    `routines` are those that a `USE` may name, such as `ptx_kernels.loops.ROUTINES`.
    """
    return entry_of(kernel, shapes, sizes, arch, routines).lowered()


def entry_of(
    kernel: Kernel,
    shapes: Shapes | None = None,
    sizes: Mapping[str, int] | None = None,
    arch: int | None = None,
    routines: Routines | None = None,
    at: Placement = ALONE,
    resizing: Resizing | None = None,
) -> Entry:
    """With `resizing`, the entry takes the kernel's sizes as a parameter."""
    sizes = sizes or {}
    if shapes is None:
        check_declared(kernel)
    else:
        check(kernel, shapes, sizes)

    @functools.cache
    def placed(at: Placement) -> Entry:
        own = shapes or Shapes({}, {})
        writer = _Lowering(kernel, own, sizes, arch, routines or {}, at, resizing)
        return _entry(writer, shapes)._replace(placed=placed)

    return placed(at)


def _entry(writer: _Lowering, shapes: Shapes | None) -> Entry:
    kernel, sizes, at = writer.kernel, writer.sizes, writer.at
    bound = kernel.bound
    across, cluster, within = ([x for x in bound if x.kind == y] for y in (GRID, CLUSTER, THREAD))
    grid, block = math.prod(x.count(sizes) for x in across + cluster), writer.threads
    number = "%block"
    if not block:  # Then the grid's coordinates count threads, and not blocks.
        number = writer.new("t", "mad.lo.u32", "%block", _PLAIN_BLOCK, "%thread")
        beyond = writer.new("p", "setp.ge.u32", number, grid)
        writer.lines.append(f"@{beyond} ret;")
        grid, block = -(-grid // _PLAIN_BLOCK), _PLAIN_BLOCK
    counts = writer.decode(number, across + cluster) | writer.decode("%thread", within)
    writer.body(bound[-1].body if bound else kernel.body, Scope(counts, threads=tuple(within)))
    if sum(writer.shared.values()) > MAX_STATIC_BYTES:
        raise SassError(f"its collectives pass the limit of {MAX_STATIC_BYTES:,} shared bytes")

    made, held = writer.made, [x for x in kernel.arrays if x.space == REGISTERS]
    arrays = shapes.arrays if shapes else [x.name for x in kernel.arrays if x.space == GLOBAL]
    words = ["%thread", "%block", *sorted({f"%{loop.index}" for loop in kernel.loops})]
    asserts = any(x.opcode == ASSERT for x in kernel.statements)
    together = writer.collectives.uses_cluster
    lines = [
        f".reg .b32 {', '.join(words)}, %t_<{made['t'] + 1}>;",
        f".reg .b64 {', '.join(f'%array_{name}' for name in arrays)}, %a_<{made['a'] + 1}>;",
        f".reg .pred %p_<{made['p'] + 1}>; {SCRATCH} {MORE_SCRATCH}",
        *(f".reg .b{x.bits} %{x.name}<{x.size}>;" for x in held),
        *(f"ld.param.u64 %array_{name}, [pointer_{name}{at.suffix}];" for name in arrays),
        f"mov.u32 %thread, %tid.x; mov.u32 %block, {at.block};",
        *[CLUSTER_ARRIVAL] * together,
        *writer.lines,
        "ret;",
        *FAILURE * asserts,
    ]
    blocks_together = cluster[0].count(sizes) if together else 1
    cluster_size = max([blocks_together, *(routine.cluster for routine in writer.used)])
    resident = max((routine.resident for routine in writer.used), default=0)
    directives = [f".reqnctapercluster {cluster_size}"] if together or cluster_size > 1 else []
    directives += [f".minnctapersm {resident}"] if resident else []
    maps = {name for routine in writer.used for name in routine.maps}
    return Entry(
        lines=lines,
        maps=[name + at.suffix for name in sorted(maps, key=lambda name: (len(name), name))],
        pointers=[f"pointer_{name}{at.suffix}" for name in arrays],
        static={f"shared_{name}": size for name, size in writer.shared.items()},
        shared=kernel.shared_bytes,
        grid=grid,
        block=block,
        cluster=cluster_size,
        resident=resident,
        directives=directives,
        arch=writer.needed_arch,
        is_for_hopper=writer.is_for_hopper,
        asserts=asserts,
        about=", ".join(f"{name} = {size}" for name, size in sizes.items()),
        is_resizable=bool(writer.resizing),
        numbers=tuple(writer.numbers.values),
    )
