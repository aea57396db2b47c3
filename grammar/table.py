"""The instruction table. The grammar's opcodes, the lowering and the screen all come from it."""

import re
from dataclasses import dataclass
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
    predicates. `%t0` and `%t1` (32 bits) and `%h0` and `%h1` (16 bits) are free to use.
    """

    name: str
    result: Kind
    sources: tuple[Kind, ...]
    cost: float  # cycles for which it occupies its unit, for each warp, on Hopper
    ptx: str
    arch: int = OLDEST_ARCH
    immediate_ptx: str = (
        ""  # used in programs, where `$table` is a constant; `ptx` takes a register
    )
    alias: str = ""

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
    # Comparison and selection. ISET gives all ones for true.
    *(_row(f"ISETP.{name}", _P, [_W, _W], 2, f"setp.{ptx}") for name, ptx in _INTEGER_TESTS),
    *(
        _row(f"ISET.{name}", _W, [_W, _W], 4, f"set.{ptx.replace('.', '.u32.')}")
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
)


def parse_arch(arch: int | str) -> int:
    """Reads 90, "90", "sm_90" or "sm_90a"."""
    found = re.fullmatch(r"(?:sm_?)?(\d{2,3})[af]?", str(arch))
    if not found or not OLDEST_ARCH <= int(found[1]) < 200:
        raise ValueError(
            f"unknown architecture {arch!r}: use sm_{OLDEST_ARCH} or later, as in sm_90"
        )
    return int(found[1])
