"""Loads, stores and atomics in PTX. Narrow elements travel packed in words."""

import math
from collections.abc import Mapping, Sequence

from ..program import SassError
from .declared import HELD_IN
from .entries import VECTOR_ATOMIC
from .program import (
    ATOMIC,
    GLOBAL,
    LOADS,
    ONCHIP,
    REGISTERS,
    RELAXED_STORE,
    VECTOR,
    Affine,
    Array,
    Loop,
    Place,
    Statement,
)
from .writer import KINDS, ONCHIP_START, Scope, Writer

_VECTOR_BYTES, _NARROW_ELEMENTS = 16, 1 << 27  # Offsets and their constants then fit in 32 bits.
_LEAST_STRIDE = 64  # A smaller offset is taken for a step within a tile, which no size changes.
_NATIVE_ATOMICS = {"FADD": "add.f32", "DADD": "add.f64", "IADD": "add.s32", "LADD": "add.u64"}
_NATIVE_ATOMICS |= {"IMIN": "min.s32", "IMAX": "max.s32", "LMIN": "min.s64", "LMAX": "max.s64"}


class Memory:
    def __init__(self, writer: Writer, axes: Mapping[str, Sequence[Affine]]) -> None:
        """`axes` are those of a task's arrays."""
        self._writer, kernel = writer, writer.kernel
        self._axes = {False: axes, True: dict(kernel.shared)}
        self._declared = {array.name: array for array in kernel.arrays}

    def _array(self, element: Place, opcode: str) -> Array:
        space = ONCHIP if opcode[2] == "S" else GLOBAL
        return self._declared.get(element.name) or Array(element.name, "F32", 0, space=space)

    def _offset(self, element: Place, array: Array) -> Affine:
        """In elements, from the start of the array."""
        total, sizes = Affine(), self._writer.sizes
        if self._declared:
            return element.subscripts[0]
        axes = self._axes[array.space == ONCHIP][element.name]
        for subscript, axis in zip(element.subscripts, axes, strict=True):
            total = total * axis.given(sizes).constant + subscript.given(sizes)
        return total

    def vector_width(self, loop: Loop, scope: Scope) -> int:
        """Of the widest aligned access that does the work of neighbouring iterations."""
        item = loop.body[0] if len(loop.body) == 1 else None
        if loop.kind != VECTOR or not isinstance(item, Statement) or not item.element:
            return 1
        count, array = loop.count(self._writer.sizes), self._array(item.element, item.opcode)
        offset = self._offset(item.element, array).given(scope.fixed)
        if offset[loop.index] == -1 and item.family != ATOMIC:  # Its lanes are then in reverse.
            offset = Affine((), -1) + offset * -1
        guards = self._writer.open_guards(item, scope.within({loop.index: count}))
        # A guard that cannot change within an aligned vector holds for all of it or for none.
        aligned = [offset, *(x + Affine((), limit) for x, limit in guards if x[loop.index])]
        register = item.written or item.read[0]
        if any(x[loop.index] != 1 for x in aligned) or not array.aligned:
            return 1
        if item.family == ATOMIC and not self._adds_vectors(item, array):
            return 1
        varying = filter(None, [item.predicate, *(offset.registers if self._declared else ())])
        if any(x.mentions(loop.index) for x in varying):
            return 1
        if array.space == REGISTERS or item.written and not register.mentions(loop.index):
            return 1
        others = [factor for x in aligned for name, factor in x.terms if name != loop.index]
        limits = [limit for x, limit in guards if x[loop.index]]
        most = 8 * _VECTOR_BYTES // array.bits
        return math.gcd(most, count, *(x.constant for x in aligned), *others, *limits)

    def _adds_vectors(self, atomic: Statement, array: Array) -> bool:
        """Hopper adds up to four floats to global memory at once."""
        return atomic.operation == "FADD" and array.space == GLOBAL and self._writer.has_arch(90)

    def _address(self, element: Place, array: Array, scope: Scope) -> str:
        writer, shared, size = self._writer, array.space == ONCHIP, array.bits // 8
        offset = self._offset(element, array).given(scope.fixed)
        wide = (
            bool(self._declared) and max(array.size, abs(offset.constant)) >= 4 * _NARROW_ELEMENTS
        )
        version = writer.version(offset, scope)
        if writer.resizing and not shared:
            least = _LEAST_STRIDE if array.name in writer.resizing.strided else math.inf
            names = tuple(name for name, _ in offset.terms)  # Equal addresses share their numbers.
            offset = writer.resized(element.subscripts[0], scope, names, least)
        key = (shared, array.name, offset.terms, wide, version)
        if key not in scope.computed:
            index, start = writer.value(offset, scope, wide), f"%array_{array.name}"
            if shared:
                name = ONCHIP_START if self._declared else f"shared_{array.name}"
                start = writer.new("t", "mov.u32", name)
                scope.computed[key] = writer.new("t", "mad.lo.u32", index, size, start)
            else:
                product = "lo.u64" if wide else "wide.s32" if self._declared else "wide.u32"
                scope.computed[key] = writer.new("a", f"mad.{product}", index, size, start)
        if abs(offset.constant) >= _NARROW_ELEMENTS and not shared:
            return f"[{writer.new('a', 'add.s64', scope.computed[key], size * offset.constant)}]"
        return f"[{scope.computed[key]}+{array.start + size * offset.constant}]"

    def copy(self, statement: Statement, scope: Scope) -> None:
        """Sixteen bytes, or zeros if its last operand is false. The copy is asynchronous."""
        writer, wanted = self._writer, statement.operands[2]
        ends = (self._address(x, self._declared[x.name], scope) for x in statement.places[:2])
        length = writer.new("t", "selp.b32", 16, 0, writer.register(wanted, scope, "p"))
        operands = f"{', '.join(ends)}, 16{f', {length}' * (wanted != 1)}"
        writer.lines.append(
            f"{writer.guard(statement, scope)}cp.async.cg.shared.global {operands};"
        )
        writer.needed_arch = max(writer.needed_arch, 80)

    def _move(self, statement: Statement, array: Array, scope: Scope) -> None:
        assert statement.element
        writer, number = self._writer, statement.element.subscripts[0].at(scope.fixed)
        if not 0 <= number < array.size:
            raise SassError(f"{statement} reaches outside its registers")
        own = writer.register(statement.written or statement.read[0], scope, HELD_IN[array.type])
        pair = [own, f"%{array.name}{number}"][:: 1 if statement.written else -1]
        writer.lines.append(f"{writer.guard(statement, scope)}mov.b{array.bits} {', '.join(pair)};")

    def _argument(self, statement: Statement, array: Array, scope: Scope) -> None:
        writer, guard = self._writer, self._writer.guard(statement, scope)
        register = writer.register(statement.places[0], scope, HELD_IN[array.type])
        if guard and "Z" in statement.opcode:
            writer.lines.append(f"mov.b{array.bits} {register}, 0;")
        move = "cvt.u32.u64" if array.bits == 32 else "mov.b64"
        writer.lines.append(f"{guard}{move} {register}, %array_{array.name};")

    def access(self, statement: Statement, *lanes: Scope) -> None:
        assert statement.element
        writer, array = self._writer, self._array(statement.element, statement.opcode)
        if array.space == REGISTERS:
            self._move(statement, array, lanes[0])
            return
        if array.is_by_value:
            for lane in lanes:
                self._argument(statement, array, lane)
            return
        if lanes[1:]:
            offset = self._offset(statement.element, array)
            first, second = (offset.given(x.fixed).constant for x in lanes[:2])
            lanes = lanes if first < second else lanes[::-1]
        guard, is_load = writer.guard(statement, lanes[0]), statement.opcode in LOADS
        address, zeroes = self._address(statement.element, array, lanes[0]), "Z" in statement.opcode
        place, bits = statement.written or statement.read[0], array.bits
        registers = [writer.register(place, x, HELD_IN[array.type]) for x in lanes]
        if statement.family == ATOMIC:
            self._atomic(statement, guard, array, address, registers)
            return
        packed, each = bits < 32 or array.type == "U32", max(1, 32 // bits)
        groups = [registers[n : n + each] for n in range(0, len(registers), each)]
        if packed:
            words = [writer.new("t") if is_load else self._packed(x, array) for x in groups]
        else:
            words = registers
        operand, vector = (
            (f"{{{', '.join(words)}}}", f".v{len(words)}") if words[1:] else (*words, "")
        )
        size, space = bits * len(groups[0]), "shared" if array.space == ONCHIP else "global"
        form = f"{vector}.{'b' if size >= 32 else 'u'}{size}"
        if not is_load:
            if statement.opcode == RELAXED_STORE:
                space, writer.needed_arch = f"relaxed.gpu.{space}", max(writer.needed_arch, 70)
            writer.lines.append(f"{guard}st.{space}{form} {address}, {operand};")
            return
        if zeroes and guard:
            writer.lines += [f"mov.b{max(bits, 32)} {word}, 0;" for word in words]
        if space == "global" and not array.is_output and not writer.at.is_coherent:
            space += ".nc"
        writer.lines.append(f"{guard}ld.{space}{form} {operand}, {address};")
        for word, group in zip(words, groups if packed else (), strict=False):
            parts = (x for n, y in enumerate(group) for x in _unpacked(y, word, n, array))
            writer.lines += [guard * (not zeroes) + x for x in parts]

    def _packed(self, registers: list[str], array: Array) -> str:
        writer, type, bits = self._writer, array.type, array.bits
        if type == "U32":
            return writer.new("t", "cvt.u32.u64", *registers)
        if "F16" in type:
            return writer.instruction(f"F2FP.{type}", writer.new("t"), registers[-1], registers[0])
        if type == "BOOL":
            registers = [writer.new("t", "selp.b32", 1, 0, x) for x in registers]
        word = registers[0]
        for n, register in enumerate(registers[1:], 1):
            word = writer.new("t", "bfi.b32", register, word, n * bits, bits)
        return word

    def _atomic(
        self, statement: Statement, guard: str, array: Array, at: str, values: list[str]
    ) -> None:
        writer, bits, value = self._writer, array.bits, values[0]
        space = "shared" if array.space == ONCHIP else "global"
        if values[1:]:
            operands = f"{at}, {{{', '.join(values)}}}"
            writer.lines.append(f"{guard}{VECTOR_ATOMIC}{len(values)}.f32 {operands};")
            writer.needed_arch = max(writer.needed_arch, 90)
            return
        if space == "shared" and statement.operation == "LADD":
            self._add_in_halves(guard, at, value)
            return
        if native := _NATIVE_ATOMICS.get(statement.operation):
            writer.lines.append(f"{guard}red.{space}.{native} {at}, {value};")
            return
        again, done = (writer.new("l")[1:] for _ in range(2))
        writer.lines += [f"@!{guard[1:]}bra {done};"] * bool(guard)
        seen = writer.new(KINDS[bits], f"ld.volatile.{space}.b{bits}", at)
        writer.lines.append(f"{again}:")
        wanted = writer.instruction(statement.operation, writer.new(KINDS[bits]), seen, value)
        found = writer.new(KINDS[bits], f"atom.{space}.cas.b{bits}", at, seen, wanted)
        changed = writer.new("p", f"setp.ne.b{bits}", found, seen)
        writer.lines += [f"mov.b{bits} {seen}, {found};", f"@{changed} bra {again};", f"{done}:"]

    def _add_in_halves(self, guard: str, at: str, value: str) -> None:
        """Shared memory adds only 32 bits by itself. The thread that overflows them carries."""
        writer = self._writer
        low, high, old = (writer.new("t", "mov.u32", 0) for _ in range(3))
        writer.lines.append(f"mov.b64 {{{low}, {high}}}, {value};")
        writer.lines.append(f"{guard}atom.shared.add.u32 {old}, {at}, {low};")
        overflows = writer.new("p", "setp.lt.u32", writer.new("t", "add.u32", old, low), low)
        high = writer.new("t", "add.u32", high, writer.new("t", "selp.u32", 1, 0, overflows))
        also = [guard[1:].strip()] if guard else []
        is_needed = writer.new("p", f"setp.ne{'.and' * len(also)}.u32", high, 0, *also)
        start, _, offset = at[1:-1].partition("+")
        writer.lines.append(f"@{is_needed} red.shared.add.u32 [{start}+{int(offset) + 4}], {high};")


def _unpacked(register: str, word: str, n: int, array: Array) -> list[str]:
    type = array.type
    if type == "BF16":
        return [
            f"and.b32 {register}, {word}, 0xffff0000;" if n else f"shl.b32 {register}, {word}, 16;"
        ]
    if type == "F16":
        return [f"mov.b32 {{%h0, %h1}}, {word};", f"cvt.f32.f16 {register}, %h{n};"]
    if type == "BOOL":
        return [f"and.b32 %t0, {word}, {255 << 8 * n};", f"setp.ne.u32 {register}, %t0, 0;"]
    if type == "U32":
        return [f"cvt.u64.u32 {register}, {word};"]
    return [f"bfe.{type[0].lower()}32 {register}, {word}, {n * array.bits}, {array.bits};"]
