"""`atom` and `red`. Lanes take their turns in order."""

from ....grammar.ptx.syntax import TYPE_BITS
from ..compiler.op import Op, handles
from ..ir import I1, PTR, Value, integer
from ..native.layout import WARP_SIZE, Access
from .access import Site
from .formats import (
    FLOAT_TYPES,
    FORMATS,
    HALF_TYPES,
    SINGLE,
    canonical,
    each_element,
    flush,
    narrow,
    propagate_nan,
    widen,
)
from .memory import SCOPES, acquire, drop_cache_hints, release

_WORDS = ("u32", "s32", "u64", "s64")
_TYPES = {
    **dict.fromkeys(("and", "or", "xor", "exch"), ("b32", "b64")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("min", "max"), _WORDS),
    "add": (*_WORDS, *FLOAT_TYPES),
    "cas": ("b16", "b32", "b64"),
}
_FLAGS = Access.WRITE | Access.STRONG | Access.UPDATE


@handles("atom", "red")
def atomic(op: Op) -> None:
    b, running = op.b, op.running
    drop_cache_hints(op)
    op.pick(*SCOPES)
    ordering = op.pick("relaxed", "acquire", "release", "acq_rel")
    space = op.pick("global", "shared", "shared::cta", "shared::cluster")
    operation = op.need(*_TYPES)
    type_ = op.need(*_TYPES[operation])
    if type_ in HALF_TYPES:
        op.need("noftz")
    returns, count = int(op.opcode == "atom"), int((op.pick("v2", "v4") or "v1")[1])
    if count > 1 and (returns or (space, operation, type_) != ("global", "add", "f32")):
        raise op.error("of the atomics on vectors, only red.global.add of f32 is supported")
    op.expect(returns + 2 + (operation == "cas"))
    element, size = integer(TYPE_BITS[type_]), TYPE_BITS[type_] // 8
    given = op.items(op.operands[1], count) if count > 1 else op.operands[returns + 1 :]
    operands = [op.read(operand, type_).as_int() for operand in given]
    site = Site(op, op.operands[returns], space, size * count, _FLAGS)
    release(op, ordering)
    site.call("resolve", size * count)
    columns = [running.data.at(index * size * WARP_SIZE) for index in range(len(operands))]
    for column, value in zip(columns, operands, strict=True):
        column.store(value.spread(WARP_SIZE))

    def update(pointer: Value, values: list[Value]) -> Value:
        """Returns what was there before."""
        old = b.variable(
            b.value(element, f"load atomic {element}, {pointer} monotonic, align {size}")
        )
        with b.loop() as done:
            seen = old.get()
            new = _combine(op, operation, type_, pointer, seen, values)
            if site.space == Access.SHARED:  # One host thread runs the whole block.
                pointer.store(new)
                b.jump(done)
            else:
                outcome = b.value(element, f"cmpxchg {pointer}, {seen}, {new} seq_cst monotonic")
                pair = f"{{{element}, i1}} {outcome.text}"
                old.set(b.value(element, f"extractvalue {pair}, 0"))
                b.leave_if(b.value(I1, f"extractvalue {pair}, 1"), done)
        return old.get()

    with b.each_lane(site.lanes) as lane:
        pointer = running.addresses.at(lane * 8).load(PTR)
        values = [column.at(lane * size).load(element) for column in columns]
        if count == 1:
            columns[0].at(lane * size).store(update(pointer, values))
        else:
            for index, value in enumerate(values):
                update(pointer.at(index * size), [value])
    acquire(op, ordering)
    if returns:
        op.result(columns[0].load(element.times(WARP_SIZE)))


def _combine(
    op: Op, operation: str, type_: str, pointer: Value, old: Value, values: list[Value]
) -> Value:
    value = values[0]
    match operation:
        case "add" if type_ in FLOAT_TYPES:
            return _float_sum(op, type_, pointer, old, value)
        case "exch":
            return value
        case "cas":
            return old.eq(value).select(values[1], old)
        case "inc":
            return old.ge(value).select(0, old + 1)
        case "dec":
            return (old.eq(0) | old.gt(value)).select(value, old - 1)
        case "min" | "max":
            return old.intrinsic(type_[0] + operation, value)
        case _:
            return old.binary(operation, value)


def _float_sum(op: Op, type_: str, pointer: Value, old: Value, value: Value) -> Value:
    format_ = FORMATS[type_]
    if type_ in HALF_TYPES:
        return each_element(
            type_, lambda a, b: narrow(widen(a, format_) + widen(b, format_), format_), old, value
        )
    a, b = old.as_float(), value.as_float()
    shared = (pointer.as_int() - op.c.shared.as_int()).lt(op.c.launch["shared_bytes"].resize(64))
    # Global memory has adders of its own. They flush subnormals, and leave a NaN as it is.
    if type_ == "f64":
        in_global = propagate_nan(a + b, b, a, quiet=False)
        return shared.select(propagate_nan(a + b, a, b), in_global).as_int()
    flushed = flush(flush(a, SINGLE) + flush(b, SINGLE), SINGLE)
    return canonical(shared.select(a + b, flushed)).as_int()
