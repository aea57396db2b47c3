"""Loads, stores and fences."""

from ....grammar.ptx.syntax import TYPE_BITS
from ..compiler.op import Op, handles
from ..compiler.steps import Memory, Symbol
from ..ir import Type, Value, integer
from ..native.layout import Access
from .access import GENERIC, SPACES, Site

_TYPES = (*(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)), "f32", "f64")
_SPACES = tuple(name for name in SPACES if name not in ("", "dynamic"))
SCOPES = ("cta", "cluster", "gpu", "sys")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_CACHE_HINTS = (
    *("nc", "ca", "cg", "cs", "lu", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{eviction}" for level in ("L1", "L2") for eviction in _EVICTIONS),
)


def drop_cache_hints(op: Op) -> None:
    """Hints change no result, and the host has its own caches."""
    while op.pick(*_CACHE_HINTS):
        pass
    if op.has("L2::cache_hint") and op.operands:
        op.read(op.operands[-1], "b64")
        op.operands = op.operands[:-1]


def release(op: Op, ordering: str) -> None:
    if ordering in ("release", "acq_rel", "sc"):
        op.b.emit("fence seq_cst")
        with op.b.when(op.c.checking, likely=False):
            op.c.call("check_fence")


def acquire(op: Op, ordering: str) -> None:
    if ordering in ("acquire", "acq_rel"):
        op.b.emit("fence acquire")


def _describe(op: Op, orderings: tuple[str, ...]) -> tuple[str, int, str, str, Access]:
    drop_cache_hints(op)
    op.expect(2)
    op.pick(*SCOPES)
    op.has("mmio")
    type_, count = op.need(*_TYPES), int((op.pick("v2", "v4") or "v1")[1])
    ordering = op.pick("weak", "volatile", "relaxed", "cv", *orderings)
    flags = GENERIC if ordering in ("", "weak") else Access.STRONG
    return type_, count, op.pick(*_SPACES), ordering, flags


@handles("ld", "ldu")
def load(op: Op) -> None:
    type_, count, space, ordering, flags = _describe(op, ("acquire",))
    if not op.step.is_checked:
        flags |= Access.UNCHECKED | Access.UNCOUNTED
    bits, address = TYPE_BITS[type_], op.operands[1]
    element = Type("f", bits) if type_[0] == "f" else integer(bits)
    if isinstance(address, Memory) and _is_parameter(address):
        values = _parameters(op, address, element, count)
    elif isinstance(address, Memory) and op.step.used_bytes != -1:
        values = [_used_part(op, address, space, bits // 8, index) for index in range(count)]
    else:
        values = Site(op, address, space, bits // 8 * count, flags).load(element, count)
    acquire(op, ordering)
    for target, value in zip(
        op.items(op.operands[0], count * op.step.run.length), values, strict=True
    ):
        op.write(target, value, extend=type_)


def _used_part(op: Op, address: Memory, space: str, width: int, index: int) -> Value:
    """Reads only those bytes of an element that matter: the rest may be unset or out of bounds."""
    used, value = op.step.used_bytes >> index * width, op.b.constant(integer(8 * width), 0)
    size = width if ~used & (1 << width) - 1 == 0 else 1
    for byte in (byte for byte in range(0, width, size) if used >> byte & 1):
        place = Memory(address.base, address.offset + index * width + byte)
        (part,) = Site(op, place, space, size, GENERIC).load(integer(8 * size), 1)
        value |= part.resize(8 * width) << 8 * byte
    return value


def _is_parameter(address: Memory) -> bool:
    return isinstance(address.base, Symbol) and address.base.space == "param"


def _parameters(op: Op, address: Memory, element: Type, count: int) -> list[Value]:
    assert isinstance(address.base, Symbol)
    start, width = address.base.offset + address.offset, element.bits // 8
    if start % width or not 0 <= start <= op.running.parameter_bytes - width * count:
        raise op.error("reads outside the kernel's parameters, or is misaligned")
    return [op.c.launch["parameters"].at(start + i * width).load(element) for i in range(count)]


@handles("st")
def store(op: Op) -> None:
    type_, count, space, ordering, flags = _describe(op, ("release",))
    address = op.operands[0]
    if space == "const" or (isinstance(address, Memory) and _is_parameter(address)):
        raise op.error("constants and a kernel's parameters cannot be written")
    items = op.items(op.operands[1], count * op.step.run.length)
    values = [op.read(item, type_, wider=True) for item in items]
    site = Site(op, address, space, TYPE_BITS[type_] // 8 * count, flags | Access.WRITE)
    release(op, ordering)
    site.store(values)


@handles("membar", "fence")
def fence(op: Op) -> None:
    op.expect(0)
    if op.has("proxy"):  # The asynchronous units see shared memory as threads do.
        op.need("async")
        op.pick("global", "shared::cta")
        return
    op.has("mbarrier_init")
    op.need(*SCOPES, "gl")
    op.pick("sc", "acq_rel", "acquire", "release")
    release(op, "sc")


@handles("prefetch", "prefetchu")
def prefetch(op: Op) -> None:
    op.expect(1)
    op.pick("global", "local")
    op.need("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")


@handles("createpolicy")
def cache_policy(op: Op) -> None:
    op.need("fractional")
    op.need("b64")
    op.expect(1, 2)
    drop_cache_hints(op)
    op.result(op.b.constant(integer(64), 0))
