"""`wmma`. A fragment is made of `mma` tiles, laid out in the registers as Hopper does it."""

from typing import NamedTuple

from ..compiler.op import Op, handles
from ..ir import I32, Value, integer
from ..native.layout import WARP_SIZE, Access
from .access import GENERIC, Site
from .matrices import need_types, whole_warp
from .products import BITS, Types, multiply_tile, per_register

_SHAPES = {"m16n16k16": (16, 16, 16), "m32n8k16": (32, 8, 16), "m8n32k16": (8, 32, 16)}
_SHAPES |= {"m16n16k8": (16, 16, 8), "m8n8k4": (8, 8, 4)}
_DEPTHS = {"f16": [16], "bf16": [16], "s8": [16], "u8": [16], "tf32": [8], "f64": [4]}
_SUM_DEPTHS = {"f16": [16], "f32": [8, 16], "s32": [16], "f64": [4]}
_HALF_OPERAND_REGISTERS = 8  # A float16 operand repeats itself to fill them.


class Fragment(NamedTuple):
    role: str  # a, b or c
    type: str
    m: int
    n: int
    k: int

    @property
    def is_swapped(self) -> bool:
        """A wide product runs as its transpose."""
        return self.n > self.m

    @property
    def starts(self) -> list[tuple[int, int]]:
        """For each register, the line of lane 0 and its place along that line.

        Four lanes hold neighbouring elements of a line, and the next four have the next line.
        """
        tall, wide = max(self.m, self.n), min(self.m, self.n)
        places, each = (wide, 2) if self.role == "c" else (self.k, per_register(self.type))
        is_left = self.role == "c" or (self.role == "a") != self.is_swapped
        lines, halves = (tall, min(tall, 16)) if is_left else (wide, 8)
        tiles, steps = range(0, lines, halves), range(0, places, 4 * each)
        found = [(x + y, z) for x in tiles for z in steps for y in range(0, halves, 8)]
        if self.role == "c":
            return [(x, y + z) for x, y in found for z in range(2 // per_register(self.type))]
        return found

    @property
    def registers(self) -> int:
        return (
            _HALF_OPERAND_REGISTERS if self.type == "f16" and self.role != "c" else len(self.starts)
        )


def _fragment(op: Op, role: str, type_: str, shape: str) -> Fragment:
    if _SHAPES[shape][2] not in (_SUM_DEPTHS if role == "c" else _DEPTHS).get(type_, ()):
        raise op.error(f"the CPU device has no .{type_} fragment of this role and shape")
    return Fragment(role, type_, *_SHAPES[shape])


def _sites(op: Op, address: int, role: str, flags: Access) -> tuple[Fragment, list[list[Site]]]:
    """For each register, where its elements lie."""
    op.expect(2, 3)
    by_rows, space = op.need("row", "col") == "row", op.pick("global", "shared", "shared::cta")
    fragment = _fragment(op, role, op.need(*BITS), op.need(*_SHAPES))
    m, n, k = fragment.m, fragment.n, fragment.k
    dense = {"a": (m, k), "b": (k, n), "c": (m, n)}[role][by_rows]
    stride = op.read(op.operands[2], "u32") if op.operands[2:] else op.b.constant(I32, dense)
    lines_are_rows = role == "a" or role == "c" and not fragment.is_swapped
    each, size = per_register(fragment.type), BITS[fragment.type] // 8
    apart, site = 2 if role == "c" else each, Site(op, op.operands[address], space, size, flags)

    def at(line: int, place: int) -> Site:
        lines = op.b.vector(I32, (line + lane // 4 for lane in range(WARP_SIZE)))
        places = op.b.vector(I32, (place + lane % 4 * apart for lane in range(WARP_SIZE)))
        slow, fast = (lines, places) if lines_are_rows == by_rows else (places, lines)
        return site.scattered((slow.resize(64) * stride.resize(64) + fast.resize(64)) * size)

    return fragment, [[at(x, y + n) for n in range(each)] for x, y in fragment.starts]


def _load(op: Op) -> None:
    fragment, sites = _sites(op, 1, op.need("a", "b", "c"), GENERIC)
    bits, words = BITS[fragment.type], []
    for elements in sites:
        parts = [x.load(integer(bits), 1)[0].resize(max(bits, 32)) for x in elements]
        words.append(sum((x << n * bits for n, x in enumerate(parts[1:], 1)), parts[0]))
    for index, target in enumerate(op.items(op.operands[0], fragment.registers)):
        op.write(target, words[index % len(words)])


def _read(op: Op, operand: int, fragment: Fragment) -> list[Value]:
    type_ = fragment.type if fragment.type in ("f32", "f64") else "b32"
    items = op.items(op.operands[operand], fragment.registers)
    return [op.read(x, type_).as_int() for x in items[: len(fragment.starts)]]


def _store(op: Op) -> None:
    op.need("d")
    fragment, sites = _sites(op, 0, "c", Access.WRITE)
    for word, elements in zip(_read(op, 1, fragment), sites, strict=True):
        for n, site in enumerate(elements):
            site.store([(word >> n * BITS[fragment.type]).resize(BITS[fragment.type])])


def _multiply(op: Op) -> None:
    op.expect(4)
    op.need("row", "col")
    op.need("row", "col")
    shape, named = op.need(*_SHAPES), [x for x in op.modifiers if x in BITS]
    if len(named) == 2:  # Then the operands are float16.
        after = op.modifiers.index(named[0]) + 1
        op.modifiers[after:after] = ["f16", "f16"]
    types = need_types(op)
    d, *given = (_fragment(op, role, x, shape) for role, x in zip("cabc", types[:4], strict=True))
    a, b, c = (_read(op, n, x) for n, x in enumerate(given, 1))
    if d.is_swapped:
        a, b, types = b, a, Types(types.d, types.b, types.a, *types[3:])
    tall, wide = max(d.m, d.n, 16) // 16, min(d.m, d.n) // 8
    pairs = [(x, y) for x in _cut(a, tall) for y in _cut(b, wide)]
    tiles = zip(pairs, _cut(c, tall * wide), strict=True)
    found = [x for pair, start in tiles for x in _tile(op, types, *pair, start)]
    for target, value in zip(op.items(op.operands[0], d.registers), found, strict=True):
        op.write(target, value)


def _tile(op: Op, types: Types, a: list[Value], b: list[Value], c: list[Value]) -> list[Value]:
    """Hopper takes tf32 four steps of k at a time, and rounds after each."""
    parts = 2 if types.a == "tf32" else 1
    for left, right in zip(_cut(a, parts), _cut(b, parts), strict=True):
        c = multiply_tile(op, types, left, right, c)
    return c


def _cut(registers: list[Value], count: int) -> list[list[Value]]:
    size = len(registers) // count
    return [registers[n * size : (n + 1) * size] for n in range(count)]


@handles("wmma")
def warp_matrices(op: Op) -> None:
    whole_warp(op)
    {"load": _load, "store": _store, "mma": _multiply}[op.need("load", "store", "mma")](op)
