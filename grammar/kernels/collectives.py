"""Reductions and scans across threads, in PTX. Their order is fixed, so their results repeat.

Lanes exchange values by shuffles, warps through shared memory, and a cluster's blocks by writing
to each other's shared memory. The elements of a tile go together, behind one barrier.
"""

import math
from collections.abc import Sequence

from .declared import WIDTHS
from .opcodes import OPCODES
from .program import CLUSTER, SCAN, Statement
from .writer import KINDS, Scope, Writer

WARP = 32


class Collectives:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._exchanges, self._opcode, self._bits = writer, 0, "", 32
        self.uses_cluster = False

    def write(self, statement: Statement, lanes: Sequence[Scope]) -> None:
        writer, bound = self._writer, self._writer.kernel.bound
        self._opcode, type = statement.operation, OPCODES[statement.operation].types[0]
        self._bits, (result, source, index) = WIDTHS[type], statement.operands
        values = [writer.register(source, x, type) for x in lanes]
        results = [writer.register(result, x, type) for x in lanes]
        loops = [*(x for x in bound if x.kind == CLUSTER), *lanes[0].threads]
        position, loop = next(x for x in enumerate(loops) if x[1].index == str(index))
        stride = math.prod(x.count({}) for x in loops[position + 1 :])
        exchanges = self._exchanges
        if statement.family == SCAN:
            values = self._scanned(values, results, f"%{loop.index}", loop.count({}))
        elif loop.kind == CLUSTER:
            values = self._across_cluster(values, f"%{loop.index}", loop.count({}))
        else:
            values = self._reduced(values, stride, loop.count({}))
        writer.lines += [
            f"mov.b{self._bits} {x}, {y};" for x, y in zip(results, values, strict=True)
        ]
        if self._exchanges > exchanges and len(lanes[0].counts) > len(bound):
            # A loop comes back to the same shared memory.
            writer.lines.append(_CLUSTER_BARRIER if loop.kind == CLUSTER else writer.at.barrier)

    def _new(self, instruction: str = "", *operands: object) -> str:
        return self._writer.new(KINDS[self._bits], instruction, *operands)

    def _combined(self, a: str, b: str, only_if: str = "") -> str:
        """Or just `b`, where the predicate is false."""
        both = self._writer.instruction(self._opcode, self._new(), a, b)
        return self._new(f"selp.b{self._bits}", both, b, only_if) if only_if else both

    def _shuffled(self, value: str, mode: str, lane: object) -> str:
        writer, rest = self._writer, (lane, 0 if mode == "up" else WARP - 1, "0xffffffff")
        if self._bits == 32:
            return writer.new("t", f"shfl.sync.{mode}.b32", value, *rest)
        writer.lines.append(f"mov.b64 {{%t0, %t1}}, {value};")
        halves = [writer.new("t", f"shfl.sync.{mode}.b32", f"%t{n}", *rest) for n in range(2)]
        return self._new("mov.b64", f"{{{', '.join(halves)}}}")

    def _butterfly(self, value: str, first: int, end: int) -> str:
        while first < end:
            value, first = self._combined(value, self._shuffled(value, "bfly", first)), 2 * first
        return value

    def _buffer(self, values: int, name: str = "") -> str:
        """Two take turns: nobody reaches the next but one while another still reads this."""
        writer, name = self._writer, name or f"exchange{self._exchanges % 2}"
        self._exchanges += 1
        writer.shared[name] = max(writer.shared.get(name, 0), values * self._bits // 8)
        return writer.new("t", "mov.u32", f"shared_{name}")

    def _slot(self, buffer: str, number: str) -> str:
        return self._writer.new("t", "mad.lo.u32", number, self._bits // 8, buffer)

    def _loaded(self, slot: str, beyond: int) -> str:
        return self._new(f"ld.shared.b{self._bits}", f"[{slot}+{beyond * self._bits // 8}]")

    def _store(self, slot: str, step: int, values: list[str], when: str, space: str = "") -> None:
        for n, value in enumerate(values):
            at = f"[{slot}+{n * step * self._bits // 8}]"
            self._writer.lines.append(f"@{when} st.shared{space}.b{self._bits} {at}, {value};")

    def _masked(self, mask: int) -> str:
        return self._writer.new("t", "and.b32", "%thread", mask)

    def _reduced(self, values: list[str], stride: int, count: int) -> list[str]:
        writer, end = self._writer, stride * count
        values = [self._butterfly(x, stride, min(end, WARP)) for x in values]
        parts, apart = end // max(stride, WARP), min(stride, WARP)
        if parts <= 1:
            return values
        # Each warp has a slot for each of its lanes that holds another result.
        slots, step = writer.threads // WARP * apart, max(stride, WARP) // WARP * apart
        buffer, warp = self._buffer(slots * len(values)), writer.new("t", "shr.u32", "%thread", 5)
        own = writer.new("t", "mad.lo.u32", warp, apart, self._masked(apart - 1))
        is_first = writer.new("p", "setp.lt.u32", self._masked(WARP - 1), apart)
        self._store(self._slot(buffer, own), slots, values, is_first)
        writer.lines.append(writer.at.barrier)
        first = writer.new("t", "and.b32", own, ~((parts - 1) * step))
        if stride == 1:
            slot = self._slot(buffer, writer.new("t", "add.u32", first, self._masked(parts - 1)))
            loaded = (self._loaded(slot, n * slots) for n in range(len(values)))
            return [self._butterfly(x, 1, parts) for x in loaded]
        slot = self._slot(buffer, first)
        return [self._total(slot, n * slots, step, parts) for n in range(len(values))]

    def _total(self, slot: str, start: int, step: int, count: int) -> str:
        if count == 1:
            return self._loaded(slot, start)
        half = count // 2
        first = self._total(slot, start, step, half)
        return self._combined(first, self._total(slot, start + half * step, step, count - half))

    def _across_cluster(self, values: list[str], rank: str, count: int) -> list[str]:
        """All threads of a block hold the same values. Thread n sends them to block n."""
        writer = self._writer
        if not self.uses_cluster:  # Every block must have started.
            writer.lines.append(_CLUSTER_WAIT)
        self.uses_cluster, writer.needed_arch = True, max(writer.needed_arch, 90)
        buffer = self._buffer(count * len(values), f"cluster{self._exchanges}")
        sends = writer.new("p", "setp.lt.u32", "%thread", count)
        target = writer.new("t", "min.u32", "%thread", count - 1)
        remote = writer.new("t", "mapa.shared::cluster.u32", self._slot(buffer, rank), target)
        self._store(remote, count, values, sends, "::cluster")
        writer.lines.append(_CLUSTER_BARRIER)
        return [self._total(buffer, n * count, 1, count) for n in range(len(values))]

    def _prefixes(self, value: str, position: str, count: int) -> str:
        """Among so many neighbouring lanes, each one's own value included."""
        for distance in (1 << n for n in range(count.bit_length() - 1)):
            reaches = self._writer.new("p", "setp.ge.u32", position, distance)
            value = self._combined(self._shuffled(value, "up", distance), value, reaches)
        return value

    def _scanned(self, values: list[str], starts: list[str], index: str, count: int) -> list[str]:
        """Each start, combined with the values of all earlier threads."""
        writer, lanes, parts = self._writer, min(count, WARP), count // WARP
        lane = self._masked(lanes - 1)
        values = [self._prefixes(x, lane, lanes) for x in values]
        if parts > 1:
            slots, warp = writer.threads // WARP, writer.new("t", "shr.u32", "%thread", 5)
            buffer = self._buffer(slots * len(values))
            is_last = writer.new("p", "setp.eq.u32", lane, WARP - 1)
            self._store(self._slot(buffer, warp), slots, values, is_last)
            writer.lines.append(writer.at.barrier)
            part, first = self._masked(parts - 1), writer.new("t", "and.b32", warp, -parts)
            slot = self._slot(buffer, writer.new("t", "add.u32", first, part))
            before = writer.new("t", "sub.u32", writer.new("t", "shr.u32", index, 5), 1)
            follows = writer.new("p", "setp.ge.u32", index, WARP)
            totals = (
                self._prefixes(self._loaded(slot, n * slots), part, parts)
                for n in range(len(values))
            )
            earlier = [self._shuffled(x, "idx", before) for x in totals]
            starts = [self._combined(x, y, follows) for x, y in zip(earlier, starts, strict=True)]
        follows = writer.new("p", "setp.ne.u32", lane, 0)
        earlier = [self._shuffled(x, "up", 1) for x in values]
        return [self._combined(x, y, follows) for x, y in zip(earlier, starts, strict=True)]


CLUSTER_ARRIVAL, _CLUSTER_WAIT = "barrier.cluster.arrive.relaxed;", "barrier.cluster.wait;"
_CLUSTER_BARRIER = f"barrier.cluster.arrive; {_CLUSTER_WAIT}"
