"""One warp's access to memory.

The fast path serves a full warp that reads one address or neighbouring ones, as a whole or in
each group of eight lanes. It checks the bounds once for the warp.
All else takes the general path.
"""

import copy
import operator
from functools import reduce
from typing import NamedTuple

from ..compiler.linear import linear_form
from ..compiler.op import Op
from ..compiler.steps import Memory, Operand, Register, Symbol
from ..ir import I64, PTR, Type, Value
from ..native.layout import SITE_BYTES, WARP_SIZE, Access

GENERIC = Access(0)
SPACES = {
    **dict.fromkeys(("global", "const", "param", "param::entry", "param::func"), Access.GLOBAL),
    **dict.fromkeys(("shared", "shared::cta", "shared::cluster", "dynamic"), Access.SHARED),
    "local": Access.LOCAL,
    "": GENERIC,
}
_LARGEST_SPAN = 1 << 40
_CACHE_LINE, _INTO_L2 = 64, 2
_AHEAD = 4096  # Later warps will probably read what lies so many bytes further on.


class _Pattern(NamedTuple):
    holds: Value
    starts: list[Value]  # of each group
    lowest: Value
    span: Value  # from the lowest start to the highest
    low_bits: Value  # of all starts together, for the alignment


def _find_pattern(op: Op, values: Value, stride: int, group: int) -> _Pattern:
    """Whether the warp is full, and its values grow by `stride` within each group."""
    key, remembered = ("pattern", values.text, stride, group), op.running.remembered
    if key not in remembered:
        groups = range(0, WARP_SIZE, group) if values.type.lanes else [0]
        starts = [values.lane(first).resize(64) for first in groups]
        lowest = highest = low_bits = starts[0]
        for start in starts[1:]:
            lowest, highest, low_bits = lowest.min(start), highest.max(start), low_bits | start
        # A 32-bit value must not wrap within its group, whether it is signed or not.
        wide = values.type.bits == 64
        holds = (highest - lowest).lt(_LARGEST_SPAN) if wide else highest.lt(2**31 - group * stride)
        if values.type.lanes:
            steps = op.b.vector(
                values.type.times(0), (i % group * stride for i in range(WARP_SIZE))
            )
            expected = values.shuffle(lane - lane % group for lane in range(WARP_SIZE)) + steps
            holds &= values.ne(expected).to_mask().eq(0) & op.running.mask.eq(-1)
        remembered[key] = _Pattern(holds, starts, lowest, highest - lowest, low_bits)
    return remembered[key]


class Site:
    """An address operand, with the number of bytes that each lane moves in each access of a run."""

    def __init__(self, op: Op, operand: Operand, space: str, size: int, flags: Access) -> None:
        if not isinstance(operand, Memory):
            raise op.error("expected an address in brackets")
        base = operand.base
        if isinstance(base, Symbol):
            self.space = SPACES.get(base.space, GENERIC)
            in_function = space.startswith("param") and base.space == "local"
            if not self.space or (SPACES[space] not in (GENERIC, self.space) and not in_function):
                raise op.error(f"the variable is not in .{space or 'global'} memory")
            value = op.address_of(base)
        else:
            self.space = SPACES[space]
            bits = max(32, base.bits) if isinstance(base, Register) else 64
            value = op.read(base, f"u{bits}") if base else op.b.constant(I64, 0)
        flags |= Access.CLUSTER if space == "shared::cluster" else GENERIC
        self.op, self.size, self.flags, self.offset = op, size, flags, operand.offset
        if size < 4 and self.space in (Access.SHARED, GENERIC):
            op.running.shared_grain = 1
        self._key = (value.text, self.space, bool(flags & Access.WRITE))
        self.base = value.resize(32 if self.space in (Access.SHARED, Access.LOCAL) else 64)
        self.lanes, self._run = op.lanes, op.step.run
        self._offsets = [self.offset + n * self._run.bytes for n in range(self._run.length)]
        self.stride = op.running.strides.of(base) if value.type.lanes else 0
        self.group = op.running.strides.lanes(base)
        self._linear = linear_form(op, self.base)
        # Accesses through one register are nearly always to one array, and share their cache.
        if self._key not in op.running.remembered:
            op.running.remembered[self._key] = op.c.worker["site_cache"].at(
                op.running.sites * SITE_BYTES
            )
            op.running.sites += 1
        self.cache: Value = op.running.remembered[self._key]

    def scattered(self, distances: Value) -> "Site":
        """The same access, so many bytes further in each lane. It takes the general path."""
        site = copy.copy(self)
        site.base = self.base + distances.resize(self.base.type.bits)
        site.stride = site._linear = None
        return site

    def store_addresses(self, further: Value | None = None) -> None:
        base = (self._linear.addresses() if self._linear else self.base) + self.offset
        base = base if further is None else base + further.resize(base.type.bits)
        self.op.running.addresses.store(base.resize(64).spread(WARP_SIZE))

    def call(self, function: str, *more: int) -> None:
        """Takes the general path, with the lanes' data side by side in the scratch space."""
        b, running, line, run = self.op.b, self.op.running, self.op.step.line, self._run

        def once(data: Value, line: Value | int) -> None:
            arguments = (running.addresses, data, self.lanes, line, int(self.flags | self.space))
            self.op.c.call_or_fault(function, *arguments, self.cache, *more)

        if run.length == 1:
            self.store_addresses()
            once(running.data, line)
            return
        with b.count(b.constant(I64, run.length)) as n:
            self.store_addresses(n * run.bytes)
            once(running.data.at(n * (WARP_SIZE * self.size)), n.resize(32) * run.lines + line)

    def _pattern(self, stride: int) -> _Pattern:
        form = self._linear
        if form is None or stride % form.scale:
            return _find_pattern(self.op, self.base, stride, self.group)
        found = _find_pattern(self.op, form.indices, stride // form.scale, self.group)
        starts = [start * form.scale + form.base for start in found.starts]
        lowest, span = found.lowest * form.scale + form.base, found.span * form.scale
        low_bits = form.base if form.scale % self.size == 0 else reduce(operator.or_, starts)
        return _Pattern(found.holds, starts, lowest, span, low_bits)

    def _fast(self, stride: int) -> tuple[Value, list[Value]]:
        """Whether the fast path applies, and the host's address of each group if it does."""
        c, remembered = self.op.c, self.op.running.remembered
        key = *self._key, stride, self.size, self.group
        if key not in remembered:
            pattern = self._pattern(stride)
            if self.space == Access.SHARED:
                first = pattern.lowest
                limit = c.watching.select(0, c.launch["shared_bytes"]).resize(64)
                pointers = [c.shared.at(start) for start in pattern.starts]
            else:
                first, limit = pattern.lowest - self.cache.load(I64), self.cache.at(8).load(I64)
                pointers = [start.as_pointer() for start in pattern.starts]
            # The largest offset that is in bounds, so that each access needs one comparison.
            room = limit - first - pattern.span - ((self.group - 1) * stride + self.size)
            usable = pattern.holds & (pattern.low_bits & self.size - 1).eq(0) & first.lt(limit)
            remembered[key] = usable.select(room, -(2**63)), first, pointers
        room, first, pointers = remembered[key]
        fast, least = room.ge(max(self._offsets), signed=True), min(self._offsets)
        fast = fast & first.ge(-least) if least < 0 else fast
        if self.op.guard is not None and self.base.type.lanes:
            fast &= self.lanes.eq(-1)
        return fast, [pointer.at(self.offset) for pointer in pointers]

    @property
    def _plain(self) -> bool:
        special = Access.STRONG | Access.ASYNC | Access.CLUSTER
        simple = self.space != Access.LOCAL and not self.flags & special
        return simple and all(x % self.size == 0 and abs(x) < 2**31 for x in self._offsets)

    @property
    def _scratch(self) -> list[Value]:
        """For each access."""
        data = self.op.running.data
        return [data.at(n * WARP_SIZE * self.size) for n in range(self._run.length)]

    def _group_pointers(self, general: str | None) -> tuple[Value | None, list[list[Value]]]:
        """Where each access's groups have their data: in place, or else in the scratch space."""
        b, data, run = self.op.b, self.op.running.data, self._run
        if not (self._plain and self.stride == self.size):
            if general:
                self.call(general)
            return None, [[x] for x in self._scratch]
        fast, pointers = self._fast(self.size)
        if general and self.space != Access.SHARED and len(pointers) == 1:
            lines = range(_AHEAD, _AHEAD + WARP_SIZE * self.size, _CACHE_LINE)
            for ahead in (x + n * run.bytes for x in lines for n in range(run.length)):
                b.call("llvm.prefetch.p0", None, pointers[0].at(ahead), 0, _INTO_L2, 1)
        chosen = [b.variable(pointer) for pointer in pointers]
        with b.when(~fast, likely=False):
            if general:
                self.call(general)
            for n, variable in enumerate(chosen):
                variable.set(data.at(n * self.group * self.size))
        found = [[variable.pointer.load(PTR) for variable in chosen]]
        for _ in range(1, run.length):
            step = fast.select(b.constant(I64, run.bytes), WARP_SIZE * self.size)
            found.append([x.at(step) for x in found[-1]])
        return fast, found

    def load(self, element: Type, count: int) -> list[Value]:
        b, width, general = self.op.b, element.bits // 8, f"load{self.size}"
        # A generic address may be local, and then means another place in each lane.
        uniform = not self.base.type.lanes and self.space in (Access.GLOBAL, Access.SHARED)

        def from_scratch() -> list[Value]:
            self.call(general)
            if not uniform:
                return [x for data in self._scratch for x in _split([data], element, count)]
            mine = (self.lanes.intrinsic("cttz") & WARP_SIZE - 1) * self.size
            places = (data.at(mine + n * width) for data in self._scratch for n in range(count))
            return [x.load(element) for x in places]

        if self.stride != 0:
            accesses = self._group_pointers(general)[1]
            return [x for pointers in accesses for x in _split(pointers, element, count)]
        if not self._plain:
            return from_scratch()
        fast, pointers = self._fast(0)
        places = [x - self.offset + n * width for x in self._offsets for n in range(count)]
        results = [b.variable(element.times(0 if uniform else WARP_SIZE)) for _ in places]
        done = b.label()
        with b.when(fast, likely=True):
            for place, result in zip(places, results, strict=True):
                result.set(_repeated([pointer.at(place).load(element) for pointer in pointers]))
            b.jump(done)
        for result, value in zip(results, from_scratch(), strict=True):
            result.set(value)
        b.begin(done)
        return [result.get() for result in results]

    def store(self, values: list[Value]) -> None:
        (fast, accesses), count = self._group_pointers(None), len(values) // self._run.length
        for n, pointers in enumerate(accesses):
            _interleave(pointers, [x.spread(WARP_SIZE) for x in values[n * count :][:count]])
        if fast is None:
            self.call(f"store{self.size}")
            return
        with self.op.b.when(~fast, likely=False):
            self.call(f"store{self.size}")


def _interleave(pointers: list[Value], values: list[Value]) -> None:
    group = WARP_SIZE // len(pointers)
    for n, pointer in enumerate(pointers):
        columns = _join([value.shuffle(range(n * group, (n + 1) * group)) for value in values])
        order = (index * group + lane for lane in range(group) for index in range(len(values)))
        pointer.store(columns.shuffle(order))


def _repeated(values: list[Value]) -> Value:
    """Each in the lanes of its group."""
    if not values[1:]:
        return values[0]
    order = (lane * len(values) // WARP_SIZE for lane in range(WARP_SIZE))
    return _join([x.spread(1) for x in values]).shuffle(order)


def _join(parts: list[Value]) -> Value:
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.lanes)
        parts = [a.shuffle(lanes, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _split(pointers: list[Value], element: Type, count: int) -> list[Value]:
    lanes = WARP_SIZE // len(pointers)
    groups = [pointer.load(element.times(lanes * count)) for pointer in pointers]
    return [
        _join([group.shuffle(range(index, lanes * count, count)) for group in groups])
        for index in range(count)
    ]
