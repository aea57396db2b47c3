"""The instruction table. The grammar's opcodes, the lowering and the screen all come from it."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from string import Template

OLDEST_ARCH = 60


class Kind(IntEnum):
    """What an operand reads, or a result holds. Registers are untyped; kinds narrow the mask."""

    WORD = 0  # an integer, or bits that may mean anything
    F32 = 1
    F16X2 = 2
    BF16X2 = 3
    ANY = 4  # a source that takes the bits of every kind
    PREDICATE = 5
    TABLE = 6  # an immediate from 0 to 255


@dataclass(frozen=True)
class Instruction:
    """One opcode.

    In `ptx`, `$d` is the result and `$a`, `$b` and `$c` are the sources, all `.b32` registers or
    predicates. `%t0` and `%t1` (32 bits), `%h0` and `%h1` (16 bits) and `%w` (64 bits) are free
    to use.
    """

    name: str
    result: Kind
    sources: tuple[Kind, ...]
    cost: float  # cycles for which it occupies its unit, for each warp, on Hopper
    ptx: str
    arch: int = OLDEST_ARCH
    immediate_ptx: str = ""  # for programs, where `$table` is a constant; `ptx` takes a register
    alias: str = ""
    from_scratch: bool = True  # If not, only a search that starts from a lifted program uses it.

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!(R\d+|RZ|P[0-6T]|RET|INF)$)[A-Z]\w*(\.\w+)*", self.name, re.ASCII):
            raise ValueError(f"{self.name!r} is not an opcode such as IMAD.HI")
        unknown = set(Template(self.ptx).get_identifiers()) - {"d", *self.placeholders}
        if unknown or not self.family or self.result in (Kind.ANY, Kind.TABLE) or self.cost < 0:
            raise ValueError(f"the operands, cost or PTX of {self.name} fit no rule of the grammar")

    @property
    def placeholders(self) -> tuple[str, ...]:
        return ("a", "b", "c", "table")[: len(self.sources)]

    @property
    def family(self) -> str:
        """The grammar's terminal for this opcode, or "" if its operands fit none."""
        marks = {Kind.PREDICATE: "p", Kind.TABLE: "t"}
        shape = "".join(marks.get(kind, "r") for kind in (self.result, *self.sources))
        return FAMILIES.get(shape, "")

    @property
    def mnemonics(self) -> set[str]:
        """The PTX instructions in its snippet, with their modifiers."""
        return {part.split()[0] for part in self.ptx.split(";") if part.strip()}


FAMILIES = {"rr": "UNARY", "rrr": "BINARY", "rrrr": "TERNARY"}
FAMILIES |= {"rrrrt": "LOOKUP", "rrrp": "SELECT", "prr": "COMPARE"}

_W, _F, _H, _B, _ANY, _P = Kind.WORD, Kind.F32, Kind.F16X2, Kind.BF16X2, Kind.ANY, Kind.PREDICATE


def _row(
    name: str, result: Kind, sources: list[Kind], cost: float, ptx: str, arch: int = 0
) -> Instruction:
    """A bare mnemonic stands for one instruction with its operands in order."""
    if " " not in ptx:
        ptx += " " + ", ".join(["$d", "$a", "$b", "$c"][: 1 + len(sources)]) + ";"
    return Instruction(name, result, tuple(sources), cost, ptx, max(arch, OLDEST_ARCH))


def _lookup_by_register() -> str:
    """Adds up the minterms that the table's bits switch on."""
    terms = (
        f"lop3.b32 %t0, $a, $b, $c, {1 << bit}; bfe.s32 %t1, $table, {bit}, 1; "
        "lop3.b32 $d, $d, %t0, %t1, 0xf8;"
        for bit in range(8)
    )
    return " ".join(["mov.b32 $d, 0;", *terms])


_RELATIONS = ("LT", "LE", "GT", "GE", "EQ", "NE")
_INTEGER_TESTS = [(name, f"{name.lower()}.s32") for name in _RELATIONS]
_INTEGER_TESTS += [(f"{name}.U32", f"{name.lower()}.u32") for name in _RELATIONS[:4]]


def _wide(ptx: str, half: str) -> str:
    """One half of what an instruction leaves in `%w`."""
    return f"{ptx}; mov.b64 {'{$d, %t0}' if half == 'low' else '{%t0, $d}'}, %w;"


def _long_shift(mnemonic: str, half: str) -> str:
    return _wide(f"mov.b64 %w, {{$a, $c}}; {mnemonic} %w, %w, $b", half)


def _eight_bit_floats(name: str) -> list[Instruction]:
    """A pair of them is the low half of a word."""
    pair, widen = f"{name.lower()}x2", "cvt.u32.u16 $d, %h0;"
    pack, unpack = f"cvt.rn.satfinite.{pair}", f"cvt.rn.f16x2.{pair}"
    return [
        _row(f"F2FP.{name}", _W, [_F, _F], 2, f"{pack}.f32 %h0, $a, $b; {widen}", 89),
        _row(f"F2FP.{name}.F16", _W, [_H], 2, f"{pack}.f16x2 %h0, $a; {widen}", 89),
        _row(f"F2FP.F16.{name}", _H, [_W], 2, f"cvt.u16.u32 %h0, $a; {unpack} $d, %h0;", 89),
    ]


_WIDE_PRODUCT = "cvt.u64.u32 %w, $c; mad.wide.u32 %w, $a, $b, %w"

# What compiled CUDA needs beyond the rest. ptxas makes several instructions of some.
_FOR_LIFTING = (
    # The third source, plus the carry of the others' sum or less the borrow of their difference
    _row("IADD.X", _W, [_W, _W, _W], 3, "add.cc.u32 %t0, $a, $b; addc.u32 $d, $c, 0;"),
    _row("ISUB.X", _W, [_W, _W, _W], 3, "sub.cc.u32 %t0, $a, $b; subc.u32 $d, $c, 0;"),
    # The halves of a 64-bit product plus a word. ptxas makes one instruction of the two.
    _row("IMAD.WIDE.LO", _W, [_W, _W, _W], 4, _wide(_WIDE_PRODUCT, "low")),
    _row("IMAD.WIDE.HI", _W, [_W, _W, _W], 4, _wide(_WIDE_PRODUCT, "high")),
    _row("SHF.L.U64.HI", _W, [_ANY, _W, _ANY], 2, _long_shift("shl.b64", "high")),
    _row("SHF.R.U64", _W, [_ANY, _W, _ANY], 2, _long_shift("shr.u64", "low")),
    _row("SHF.R.S64", _W, [_ANY, _W, _ANY], 2, _long_shift("shr.s64", "low")),
    _row("IDP.4A.U8.U8", _W, [_W, _W, _W], 2, "dp4a.u32.u32", 61),
    _row("IDP.4A.U8.S8", _W, [_W, _W, _W], 2, "dp4a.u32.s32", 61),
    _row("IDP.4A.S8.S8", _W, [_W, _W, _W], 2, "dp4a.s32.s32", 61),
    _row("IDP.2A.U16.U8", _W, [_W, _W, _W], 2, "dp2a.lo.u32.u32", 61),
    _row("IDP.2A.S16.S8", _W, [_W, _W, _W], 2, "dp2a.lo.s32.s32", 61),
    _row("IDIV", _W, [_W, _W], 30, "div.s32"),
    _row("IDIV.U32", _W, [_W, _W], 25, "div.u32"),
    _row("IREM", _W, [_W, _W], 30, "rem.s32"),
    _row("IREM.U32", _W, [_W, _W], 25, "rem.u32"),
    _row("FSETP.NAN", _P, [_F, _F], 2, "setp.nan.f32"),
    *(_row(f"FFMA.{x.upper()}", _F, [_F] * 3, 1, f"fma.{x}.f32") for x in ("rz", "rm", "rp")),
    # These round correctly, and the five after them keep subnormal numbers.
    _row("FDIV", _F, [_F, _F], 15, "div.rn.f32"),
    _row("MUFU.RCP.RN", _F, [_F], 12, "rcp.rn.f32"),
    _row("MUFU.SQRT.RN", _F, [_F], 12, "sqrt.rn.f32"),
    _row("FDIV.APPROX", _F, [_F, _F], 9, "div.approx.f32"),
    *(
        _row(f"MUFU.{name}.DENORM", _F, [_F], 9, f"{ptx}.approx.f32")
        for name, ptx in (("EX2", "ex2"), ("LG2", "lg2"), ("RSQ", "rsqrt"), ("SQRT", "sqrt"))
    ),
    _row("FRND.CEIL", _F, [_F], 8, "cvt.rpi.f32.f32"),
    _row("FRND.TRUNC", _F, [_F], 8, "cvt.rzi.f32.f32"),
    _row("F2I.FLOOR", _W, [_F], 8, "cvt.rmi.s32.f32"),
    _row("F2I.U32", _W, [_F], 8, "cvt.rni.u32.f32"),
    _row("F2I.U32.TRUNC", _W, [_F], 8, "cvt.rzi.u32.f32"),
    _row("F2F.F32.F16.HI", _F, [_H], 2, "mov.b32 {%h0, %h1}, $a; cvt.f32.f16 $d, %h1;"),
    *_eight_bit_floats("E4M3"),
    *_eight_bit_floats("E5M2"),
    _row("HNEG2", _H, [_H], 1, "neg.f16x2"),
    _row("HABS2", _H, [_H], 1, "abs.f16x2", 75),
    _row("HFMA2.SAT", _H, [_H, _H, _H], 1, "fma.rn.sat.f16x2"),
    _row("HFMA2.RELU", _H, [_H, _H, _H], 1, "fma.rn.relu.f16x2", 80),
    _row("HNEG2.BF16", _B, [_B], 1, "neg.bf16x2", 80),
    _row("HABS2.BF16", _B, [_B], 1, "abs.bf16x2", 80),
    _row("HFMA2.BF16.RELU", _B, [_B, _B, _B], 1, "fma.rn.relu.bf16x2", 80),
    _row("HMIN2.BF16", _B, [_B, _B], 2, "min.bf16x2", 80),
    _row("HMAX2.BF16", _B, [_B, _B], 2, "max.bf16x2", 80),
    _row("MUFU.EX2.BF16X2", _B, [_B], 16, "ex2.approx.ftz.bf16x2", 90),
    _row("MUFU.TANH.BF16X2", _B, [_B], 16, "tanh.approx.bf16x2", 90),
)

# New rows go at the end, so that the tokens of stored policies and runs keep their numbers.
TABLE: tuple[Instruction, ...] = (
    _row("MOV", _W, [_ANY], 1, "mov.b32"),
    # Integer arithmetic
    _row("IADD", _W, [_W, _W], 1, "add.s32"),
    _row("IADD3", _W, [_W, _W, _W], 2, "add.s32 %t0, $a, $b; add.s32 $d, %t0, $c;"),
    _row("ISUB", _W, [_W, _W], 1, "sub.s32"),
    _row("INEG", _W, [_W], 1, "neg.s32"),
    _row("IABS", _W, [_W], 2, "abs.s32"),
    _row("IMUL", _W, [_W, _W], 2, "mul.lo.s32"),
    _row("IMUL.HI", _W, [_W, _W], 4, "mul.hi.s32"),
    _row("IMUL.HI.U32", _W, [_W, _W], 4, "mul.hi.u32"),
    _row("IMAD", _W, [_W, _W, _W], 2, "mad.lo.s32"),
    _row("IMAD.HI", _W, [_W, _W, _W], 5, "mad.hi.s32"),
    _row("IMAD.HI.U32", _W, [_W, _W, _W], 5, "mad.hi.u32"),
    _row("IMIN", _W, [_W, _W], 2, "min.s32"),
    _row("IMIN.U32", _W, [_W, _W], 2, "min.u32"),
    _row("IMAX", _W, [_W, _W], 2, "max.s32"),
    _row("IMAX.U32", _W, [_W, _W], 2, "max.u32"),
    # Logic, shifts and bits
    _row("LOP.AND", _W, [_ANY, _ANY], 2, "and.b32"),
    _row("LOP.OR", _W, [_ANY, _ANY], 2, "or.b32"),
    _row("LOP.XOR", _W, [_ANY, _ANY], 2, "xor.b32"),
    _row("LOP.ANDN", _W, [_ANY, _ANY], 2, "not.b32 %t0, $b; and.b32 $d, $a, %t0;"),
    _row("LOP.NOT", _W, [_ANY], 2, "not.b32"),
    Instruction(
        "LOP3.LUT",
        _W,
        (_ANY, _ANY, _ANY, Kind.TABLE),
        2,
        _lookup_by_register(),
        immediate_ptx="lop3.b32 $d, $a, $b, $c, $table;",
        alias="LOP3",
    ),
    _row("SHL", _W, [_ANY, _W], 2, "shl.b32"),
    _row("SHR.U32", _W, [_ANY, _W], 2, "shr.u32"),
    _row("SHR.S32", _W, [_ANY, _W], 2, "shr.s32"),
    # As in SASS, the count or selector is the middle source.
    _row("SHF.L.W", _W, [_ANY, _W, _ANY], 2, "shf.l.wrap.b32 $d, $a, $c, $b;"),
    _row("SHF.R.W", _W, [_ANY, _W, _ANY], 2, "shf.r.wrap.b32 $d, $a, $c, $b;"),
    _row("PRMT", _W, [_ANY, _W, _ANY], 2, "prmt.b32 $d, $a, $c, $b;"),
    _row("POPC", _W, [_W], 8, "popc.b32"),
    _row("FLO.U32", _W, [_W], 8, "bfind.u32"),
    _row("CLZ", _W, [_W], 8, "clz.b32"),
    _row("BREV", _W, [_W], 8, "brev.b32"),
    # Comparison and selection. ISET gives all ones for true. It avoids PTX's `set`, whose result
    # ptxas 13.0 takes for 1 when it is compared with 1.
    *(_row(f"ISETP.{name}", _P, [_W, _W], 2, f"setp.{ptx}") for name, ptx in _INTEGER_TESTS),
    *(
        _row(
            f"ISET.{name}", _W, [_W, _W], 4, f"setp.{ptx} %test, $a, $b; selp.b32 $d, -1, 0, %test;"
        )
        for name, ptx in _INTEGER_TESTS
        if name[0] != "G"
    ),
    *(_row(f"FSETP.{name}", _P, [_F, _F], 2, f"setp.{name.lower()}.f32") for name in _RELATIONS),
    _row("SEL", _W, [_ANY, _ANY, _P], 2, "selp.b32"),
    # Float32. `.rn` stops ptxas from fusing a product into a sum, which would change the result.
    _row("FADD", _F, [_F, _F], 1, "add.rn.f32"),
    _row("FSUB", _F, [_F, _F], 1, "sub.rn.f32"),
    _row("FMUL", _F, [_F, _F], 1, "mul.rn.f32"),
    _row("FFMA", _F, [_F, _F, _F], 1, "fma.rn.f32"),
    _row("FFMA.SAT", _F, [_F, _F, _F], 1, "fma.rn.sat.f32"),
    _row("FNEG", _F, [_F], 1, "neg.f32"),
    _row("FABS", _F, [_F], 1, "abs.f32"),
    _row("FMIN", _F, [_F, _F], 2, "min.f32"),
    _row("FMAX", _F, [_F, _F], 2, "max.f32"),
    _row("MUFU.EX2", _F, [_F], 8, "ex2.approx.ftz.f32"),
    _row("MUFU.LG2", _F, [_F], 8, "lg2.approx.ftz.f32"),
    _row("MUFU.RCP", _F, [_F], 8, "rcp.approx.ftz.f32"),
    _row("MUFU.RSQ", _F, [_F], 8, "rsqrt.approx.ftz.f32"),
    _row("MUFU.SQRT", _F, [_F], 8, "sqrt.approx.ftz.f32"),
    _row("MUFU.SIN", _F, [_F], 8, "sin.approx.ftz.f32"),
    _row("MUFU.COS", _F, [_F], 8, "cos.approx.ftz.f32"),
    _row("MUFU.TANH", _F, [_F], 8, "tanh.approx.f32", 75),
    # Conversions. F2FP packs its first source into the high half.
    _row("FRND", _F, [_F], 8, "cvt.rni.f32.f32"),
    _row("FRND.FLOOR", _F, [_F], 8, "cvt.rmi.f32.f32"),
    _row("I2F", _F, [_W], 2, "cvt.rn.f32.s32"),
    _row("I2F.U32", _F, [_W], 2, "cvt.rn.f32.u32"),
    _row("F2I", _W, [_F], 8, "cvt.rni.s32.f32"),
    _row("F2I.TRUNC", _W, [_F], 8, "cvt.rzi.s32.f32"),
    _row("F2F.F32.F16", _F, [_H], 2, "mov.b32 {%h0, %h1}, $a; cvt.f32.f16 $d, %h0;"),
    _row(
        "F2FP.F16",
        _H,
        [_F, _F],
        2,
        "cvt.rn.f16.f32 %h1, $a; cvt.rn.f16.f32 %h0, $b; mov.b32 $d, {%h0, %h1};",
    ),
    _row("F2FP.BF16", _B, [_F, _F], 2, "cvt.rn.bf16x2.f32", 80),
    # Pairs of halves, and of bfloat16
    _row("HADD2", _H, [_H, _H], 1, "add.rn.f16x2"),
    _row("HSUB2", _H, [_H, _H], 1, "sub.rn.f16x2"),
    _row("HMUL2", _H, [_H, _H], 1, "mul.rn.f16x2"),
    _row("HFMA2", _H, [_H, _H, _H], 1, "fma.rn.f16x2"),
    _row("HMIN2", _H, [_H, _H], 2, "min.f16x2", 80),
    _row("HMAX2", _H, [_H, _H], 2, "max.f16x2", 80),
    _row("MUFU.EX2.F16X2", _H, [_H], 16, "ex2.approx.f16x2", 75),
    _row("MUFU.TANH.F16X2", _H, [_H], 16, "tanh.approx.f16x2", 75),
    _row("HADD2.BF16", _B, [_B, _B], 1, "add.rn.bf16x2", 90),
    _row("HSUB2.BF16", _B, [_B, _B], 1, "sub.rn.bf16x2", 90),
    _row("HMUL2.BF16", _B, [_B, _B], 1, "mul.rn.bf16x2", 90),
    _row("HFMA2.BF16", _B, [_B, _B, _B], 1, "fma.rn.bf16x2", 80),
    *(replace(row, from_scratch=False) for row in _FOR_LIFTING),
)


FROM_SCRATCH = tuple(row for row in TABLE if row.from_scratch)


def parse_arch(arch: int | str) -> int:
    """Reads 90, "90", "sm_90" or "sm_90a"."""
    found = re.fullmatch(r"(?:sm_?)?(\d{2,3})[af]?", str(arch))
    if not found or not OLDEST_ARCH <= int(found[1]) < 200:
        raise ValueError(
            f"unknown architecture {arch!r}: use sm_{OLDEST_ARCH} or later, as in sm_90"
        )
    return int(found[1])
