"""The rows of the table that stand for a `call`: a float instruction, or one on bits."""

import re
import struct
from collections.abc import Callable, Sequence

from ...grammar import TABLE, Immediate
from ..symbolic.values import Unsupported
from .emitter import ZERO, Emitter, Word, word

_IN_ORDER = re.compile(r"([\w.]+) \$d(, \$a(, \$b(, \$c)?)?)?;")
_BY_MNEMONIC = {
    found[1]: row.name for row in TABLE[::-1] if (found := _IN_ORDER.fullmatch(row.ptx))
}
_BY_MNEMONIC |= {"lop3.b32": "LOP3.LUT", "cvt.rn.f16x2.f32": "F2FP.F16"}
_BY_MNEMONIC |= {f"{x}.approx.f32": f"MUFU.{x.upper()}" for x in ("sin", "cos")}
for _name in ("e4m3", "e5m2"):
    _BY_MNEMONIC[f"cvt.rn.satfinite.{_name}x2.f32"] = f"F2FP.{_name.upper()}"
    _BY_MNEMONIC[f"cvt.rn.satfinite.{_name}x2.f16x2"] = f"F2FP.{_name.upper()}.F16"
    _BY_MNEMONIC[f"cvt.rn.f16x2.{_name}x2"] = f"F2FP.F16.{_name.upper()}"
# In these the count or the selector is the last operand of PTX, and the middle one of ours.
_COUNT_LAST = {"prmt.b32": "PRMT", "shf.l.wrap.b32": "SHF.L.W", "shf.r.wrap.b32": "SHF.R.W"}
_CLAMPED = {"shf.l.clamp.b32": "SHF.L.U64.HI", "shf.r.clamp.b32": "SHF.R.U64"}
_ONE = {"f32": 0x3F800000, "f16x2": 0x3C003C00, "bf16x2": 0x3F803F80}
SIGN = {"f32": 0x80000000, "f16x2": 0x80008000, "bf16x2": 0x80008000}
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_WHOLE = {"rni": "FRND", "rmi": "FRND.FLOOR", "rpi": "FRND.CEIL", "rzi": "FRND.TRUNC"}
_INTEGER = re.compile(r"[us](8|16|32)")


def as_single(double: int) -> Immediate:
    value = struct.unpack("<d", double.to_bytes(8, "little"))[0]
    value = value if abs(value) < 3.4e38 else value * float("inf")
    return Immediate(int.from_bytes(struct.pack("<f", value), "little"))


def widened(emit: Emitter, x: Word, type_: str) -> Word:
    """The float32 that equals the float in a word's low bits."""
    if type_ == "bf16":
        return emit("SHL", x, word(16))
    return emit("F2F.F32.F16", x) if type_ == "f16" else x


def call(emit: Emitter, mnemonic: str, operands: Sequence[Word], nearly: bool) -> Word:
    """With `nearly`, a row that differs in rounding or for subnormal numbers will do."""
    forms = [mnemonic]
    if nearly:
        forms.append(mnemonic.replace(".ftz", "").replace("div.full", "div.approx"))
        forms.append(re.sub(r"\.r[zmp]\b", ".rn", forms[-1]).replace("rcp.approx", "rcp.rn"))
    for form in forms:
        if (found := _exactly(emit, form, operands)) is not None:
            return found
    raise Unsupported(f"the language has no instruction for {mnemonic}")


def _exactly(emit: Emitter, mnemonic: str, operands: Sequence[Word]) -> Word | None:
    opcode, *modifiers = mnemonic.split(".")
    if mnemonic in _BY_MNEMONIC:
        return emit(_BY_MNEMONIC[mnemonic], *operands)
    if mnemonic in _COUNT_LAST | _CLAMPED:
        a, b, count = operands
        count = emit("IMIN.U32", count, word(32)) if mnemonic in _CLAMPED else count
        return emit((_COUNT_LAST | _CLAMPED)[mnemonic], a, count, b)
    if opcode == "cvt":
        return _converted(emit, modifiers[:-2], modifiers[-2], modifiers[-1], operands[0])
    if modifiers[-1] in ("f16", "bf16"):
        return _exactly(emit, mnemonic + "x2", operands)
    rule = _RULES.get(opcode) or _RULES.get(mnemonic)
    return rule(emit, opcode, modifiers, operands) if rule else None


def _arithmetic(
    emit: Emitter, opcode: str, modifiers: list[str], operands: Sequence[Word]
) -> Word | None:
    """A sum or a product with a rounding or a clamp of its own is a multiply-add."""
    if (type_ := modifiers[-1]) not in _ONE:
        return None
    if modifiers[0] not in _ROUNDINGS:
        return _exactly(emit, ".".join([opcode, "rn", *modifiers]), operands)
    (a, b), one, sign = operands, _ONE[type_], SIGN[type_]
    nothing = word(sign * (modifiers[0] != "rm"))  # the zero that changes no product's sign
    fused = {"add": (a, word(one), b), "sub": (b, word(one | sign), a), "mul": (a, b, nothing)}
    return _exactly(emit, ".".join(["fma", *modifiers]), fused[opcode])


def _signed_find(emit: Emitter, _: str, __: list[str], operands: Sequence[Word]) -> Word:
    (a,) = operands
    return emit("FLO.U32", emit("LOP.XOR", a, emit("SHR.S32", a, word(31))))


def _leading_zeros(emit: Emitter, _: str, __: list[str], operands: Sequence[Word]) -> Word:
    (a,) = operands
    return emit("SEL", emit("CLZ", a), word(-1), emit("ISETP.NE", a, ZERO))


def _dot(emit: Emitter, opcode: str, modifiers: list[str], operands: Sequence[Word]) -> Word | None:
    a, b, c = operands
    if modifiers[0] == "hi":
        lower = ".".join([opcode, "lo", *modifiers[1:]])
        return _exactly(emit, lower, [a, emit("SHR.U32", b, word(16)), c])
    return emit("IDP.4A.U8.S8", b, a, c) if opcode == "dp4a" else None


_RULES: dict[str, Callable[[Emitter, str, list[str], Sequence[Word]], Word | None]] = {
    **dict.fromkeys(("add", "sub", "mul"), _arithmetic),
    **dict.fromkeys(("dp4a", "dp2a"), _dot),
    "bfind.s32": _signed_find,
    "bfind.shiftamt.u32": _leading_zeros,
    "copysign.f32": lambda emit, _, __, x: emit("LOP3.LUT", *x, word(SIGN["f32"]), word(0xE4)),
    "mad": lambda emit, _, modifiers, x: _exactly(emit, ".".join(["fma", *modifiers]), x),
}


def _converted(emit: Emitter, how: list[str], target: str, source: str, x: Word) -> Word | None:
    """By way of float32."""
    if _INTEGER.fullmatch(source):
        # What a half can hold, float32 holds exactly.
        exact = source[1:] != "32" or target == "f16"
        if how != ["rn"] or not (exact or target == "f32" or emit.used_bits(x) < 1 << 24):
            return None
        x = emit.extended(x, int(source[1:]), source[0] == "s")
        x = emit("I2F" if source[0] == "s" else "I2F.U32", x)
    elif source in ("f16", "bf16", "f32"):
        x = widened(emit, x, source)
    else:
        return None
    whole = next((_WHOLE[word] for word in how if word in _WHOLE), None)
    if _INTEGER.fullmatch(target) and whole:
        return _to_integer(emit, x, how[0], target)
    x = emit(whole, x) if whole else x
    x = emit("FFMA.SAT", x, word(_ONE["f32"]), ZERO) if "sat" in how else x
    if set(how) - {"rn", "sat", *_WHOLE} or target not in ("f16", "bf16", "f32"):
        return None
    return x if target == "f32" else emit(f"F2FP.{target.upper()}", ZERO, x)


def _to_integer(emit: Emitter, x: Word, rounding: str, target: str) -> Word:
    signed, bits = target[0] == "s", int(target[1:])
    if name := _BY_MNEMONIC.get(f"cvt.{rounding}.{target[0]}32.f32"):
        x = emit(name, x)
    else:
        x = emit("F2I.TRUNC" if signed else "F2I.U32.TRUNC", emit(_WHOLE[rounding], x))
    if bits == 32:
        return x
    if signed:
        return emit("IMAX", emit("IMIN", x, word((1 << bits - 1) - 1)), word(-1 << bits - 1))
    return emit("IMIN.U32", x, word((1 << bits) - 1))
