"""Moves, and conversions between address spaces."""

from ....grammar.ptx.syntax import TYPE_BITS
from ..compiler.op import Op, handles
from ..compiler.steps import Several
from ..native.layout import LOCAL_WINDOW, SHARED_WINDOW
from .bits import BIT_TYPES
from .integers import INTEGERS

# Global, constant and parameter addresses are the host's own, and so are already generic.
_WINDOWS = {"shared": SHARED_WINDOW, "shared::cta": SHARED_WINDOW, "local": LOCAL_WINDOW}
_WINDOWS |= {"global": 0, "const": 0, "param": 0}


@handles("mov")
def move(op: Op) -> None:
    type_ = op.need("pred", *BIT_TYPES, *INTEGERS, "f32", "f64")
    op.expect(2)
    target, source = op.operands
    if vector := op.pick("v2", "v4"):
        values = [op.read(item, type_) for item in op.items(source, int(vector[1]))]
        for item, value in zip(op.items(target, len(values)), values, strict=True):
            op.write(item, value)
        return
    packed = target if isinstance(target, Several) else source
    if not isinstance(packed, Several):
        op.result(op.read(source, type_))
        return
    total, count = TYPE_BITS[type_], len(packed.items)
    if type_[0] != "b" or count not in (2, 4) or total < 8 * count:
        raise op.error("only a .b type splits, into 2 or 4 parts of at least a byte")
    bits = total // count
    if packed is target:
        whole = op.read(source, type_)
        for index, item in enumerate(packed.items):
            op.write(item, (whole >> index * bits).resize(bits))
    else:
        whole, *rest = (op.read(item, f"b{bits}").resize(total) for item in packed.items)
        for index, part in enumerate(rest, 1):
            whole |= part << index * bits
        op.result(whole)


@handles("cvta")
def convert_address(op: Op) -> None:
    window = _WINDOWS[op.need(*_WINDOWS)]
    (address,) = op.sources(op.need("u64"))
    window = -window if op.has("to") else window
    op.result(address + window if window else address)


@handles("isspacep")
def is_in_space(op: Op) -> None:
    window = _WINDOWS[op.need("shared", "shared::cta", "local", "global")]
    (address,) = op.sources("u64")
    op.result((address >> 32).eq(window >> 32) if window else address.lt(LOCAL_WINDOW))
