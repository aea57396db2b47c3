"""The opcodes of whole kernels: the table's rows, and the same operations in wider types."""

from typing import NamedTuple

from ..table import OLDEST_ARCH, TABLE, Instruction, Kind

# %t0 and %t1, %h0 and %h1, %w and %v, and %q are free to use in a snippet.
MORE_SCRATCH = ".reg .b64 %v; .reg .pred %q;"


class Opcode(NamedTuple):
    name: str
    types: str  # of the result and the sources: float32, double, int32, long or predicate
    ptx: str
    arch: int = OLDEST_ARCH
    older_ptx: str = ""  # for cards before `arch`
    alias: str = ""

    @property
    def family(self) -> str:
        return ("UNARY", "BINARY", "TERNARY")[len(self.types) - 2]


def _from_table(row: Instruction) -> Opcode:
    letters = {Kind.F32: "f", Kind.PREDICATE: "p"}
    types = "".join(letters.get(kind, "i") for kind in (row.result, *row.sources))
    return Opcode(row.name, "ff" if row.name == "MOV" else types, row.ptx, row.arch)


def _plain(name: str, types: str, ptx: str, arch: int = OLDEST_ARCH, older: str = "") -> Opcode:
    operands = ", ".join(["$d", "$a", "$b", "$c"][: len(types)])
    return Opcode(name, types, ptx if " " in ptx else f"{ptx} {operands};", arch, older)


def _keeping_nan(op: str, bits: int) -> str:
    free, nan = ("%t0", "0x7fffffff") if bits == 32 else ("%w", "0x7fffffffffffffff")
    return f"{op}.f{bits} {free}, $a, $b; setp.nan.f{bits} %q, $a, $b; " + (
        f"selp.b{bits} $d, {nan}, {free}, %q;"
    )


def _to_bfloat16(source: str, result: str) -> str:
    """To nearest even, in the high half."""
    return (
        f"bfe.u32 %t0, {source}, 16, 1; add.u32 %t0, %t0, {source}; add.u32 %t0, %t0, 0x7fff; "
        f"setp.nan.f32 %q, {source}, {source}; selp.b32 {result}, 0x7fff0000, %t0, %q;"
    )


def _long_shift(mnemonic: str) -> str:
    return f"min.u64 %w, $b, 64; cvt.u32.u64 %t0, %w; {mnemonic} $d, $a, %t0;"


# Of numbers that are not negative. Each round is exact, and its quotient cannot overflow.
_LARGER = "mul.rn.f64 %s, %v, 0d6570000000000000; setp.le.f64 %q, %s, %w; selp.b64 %v, %s, %v, %q;"
_REMAINDER = (
    "{ .reg .b64 %s; mov.b64 %w, $a; again: setp.lt.f64 %q, %w, $b; "
    f"setp.nan.or.f64 %q, %w, %w, %q; @%q bra done; mov.b64 %v, $b; {_LARGER} {_LARGER} "
    "div.rz.f64 %s, %w, %v; cvt.rzi.f64.f64 %s, %s; neg.f64 %s, %s; fma.rn.f64 %w, %s, %v, %w; "
    "bra again; done: mov.b64 $d, %w; }"
)
_RELATIONS = ("LT", "LE", "GT", "GE", "EQ")
_ROUNDINGS = {"": "rni", ".FLOOR": "rmi", ".CEIL": "rpi", ".TRUNC": "rzi"}

_WIDER = (
    *(
        _plain(f"{x.upper()}MOV", x * 2, f"mov.b{n}")
        for x, n in zip("ild", (32, 64, 64), strict=True)
    ),
    *(_plain(f"{x.upper()}SEL", f"{x * 3}p", f"selp.b{32 << (x != 'f')}") for x in "fld"),
    _plain("PMOV", "pp", "mov.pred"),
    _plain("PSEL", "pppp", "@$c mov.pred %q, $a; @!$c mov.pred %q, $b; mov.pred $d, %q;"),
    *(_plain(f"PLOP.{x.upper()}", "ppp", f"{x}.pred") for x in ("and", "or", "xor")),
    _plain("PLOP.NOT", "pp", "not.pred"),
    _plain("LOP3.AND.XOR", "iiii", "lop3.b32 $d, $a, $b, $c, 0x6a;"),
    _plain("SHFL.BFLY", "ffi", "shfl.sync.bfly.b32 $d, $a, $b, 31, -1;"),
    _plain("SHFL.IDX", "iii", "shfl.sync.idx.b32 $d, $a, $b, 31, -1;"),
    _plain("IQUO", "iii", "div.u32"),  # of a number that is not negative, and quick for a constant
    # Float32
    *(
        _plain(f"F{x.upper()}.NAN", "fff", f"{x}.NaN.f32", 80, _keeping_nan(x, 32))
        for x in ("min", "max")
    ),
    _plain("FSETP.NEU", "pff", "setp.neu.f32"),
    _plain("FCOPYSIGN", "fff", "copysign.f32 $d, $b, $a;"),
    _plain("FDIV.FULL", "fff", "div.full.f32"),
    # Float64
    *(_plain(f"D{x.upper()}", "ddd", f"{x}.rn.f64") for x in ("add", "sub", "mul", "div")),
    *(_plain(f"D{x.upper()}", "dd", f"{x}.f64") for x in ("neg", "abs")),
    *(_plain(f"D{x.upper()}.NAN", "ddd", _keeping_nan(x, 64)) for x in ("min", "max")),
    *(_plain(f"DSETP.{x}", "pdd", f"setp.{x.lower()}.f64") for x in (*_RELATIONS, "NEU")),
    *(_plain(f"DRND{name}", "dd", f"cvt.{x}.f64.f64") for name, x in _ROUNDINGS.items()),
    _plain("DFMA", "dddd", "fma.rn.f64"),
    _plain("DSQRT", "dd", "sqrt.rn.f64"),
    _plain("DCOPYSIGN", "ddd", "copysign.f64 $d, $b, $a;"),
    _plain("DREM", "ddd", _REMAINDER),
    # 64-bit integers
    *(_plain(f"L{x.upper()}", "lll", f"{x}.s64") for x in "add sub min max div rem".split()),
    *(_plain(f"L{x.upper()}", "ll", f"{x}.s64") for x in ("neg", "abs")),
    *(_plain(f"LSETP.{x}", "pll", f"setp.{x.lower()}.s64") for x in (*_RELATIONS, "NE")),
    *(_plain(f"LLOP.{x.upper()}", "lll", f"{x}.b64") for x in ("and", "or", "xor")),
    *(_plain(f"L{x.upper()}.U64", "lll", f"{x}.u64") for x in ("div", "rem")),
    _plain("LLOP.NOT", "ll", "not.b64"),
    _plain("LMUL", "lll", "mul.lo.s64"),
    _plain("LMUL.WIDE.U32", "lii", "mul.wide.u32"),
    _plain("LMULHI", "lll", "mul.hi.u64"),
    _plain("LSHL", "lll", _long_shift("shl.b64")),
    _plain("LSHR", "lll", _long_shift("shr.s64")),
    # Conversions. Those to a narrow type leave its value in the register's own type.
    *(
        _plain(f"{source[0].upper()}2{result[0].upper()}", result[0] + source[0], f"cvt.{ptx}")
        for source, result, ptx in (
            ("float", "double", "f64.f32"),
            ("double", "float", "rn.f32.f64"),
            ("int", "long", "s64.s32"),
            ("long", "int", "u32.u64"),
            ("int", "double", "rn.f64.s32"),
            ("long", "float", "rn.f32.s64"),
            ("long", "double", "rn.f64.s64"),
            ("float", "long", "rzi.s64.f32"),
            ("double", "int", "rzi.s32.f64"),
            ("double", "long", "rzi.s64.f64"),
        )
    ),
    *(
        _plain(f"I2I.{x}{bits}", "ii", f"bfe.{x.lower()}32 $d, $a, 0, {bits};")
        for x in "US"
        for bits in (8, 16)
    ),
    _plain("L2L.U32", "ll", "and.b64 $d, $a, 0xffffffff;"),
    _plain("F2F.TF32", "ff", "cvt.rna.tf32.f32", 80),
    _plain("F2F.TF32.RN", "ff", "cvt.rn.tf32.f32", 90),
    _plain("F2F.F16", "ff", "cvt.rn.f16.f32 %h0, $a; cvt.f32.f16 $d, %h0;"),
    _plain(
        "F2F.BF16",
        "ff",
        "mov.b32 %t0, 0; cvt.rn.bf16x2.f32 $d, $a, %t0;",
        80,
        _to_bfloat16("$a", "%t0") + " and.b32 $d, %t0, 0xffff0000;",
    ),
)

OPCODES = {
    x.name: x
    for x in (*(_from_table(row) for row in TABLE if Kind.TABLE not in row.sources), *_WIDER)
}
OPCODES["F2FP.BF16"] = OPCODES["F2FP.BF16"]._replace(
    older_ptx=f"{_to_bfloat16('$a', '%t1')} {_to_bfloat16('$b', '%t0')} "
    "prmt.b32 $d, %t0, %t1, 0x7632;"
)
# A task's kernel is checked and screened in float32 alone.
FOR_TASKS = {
    row.name for row in TABLE if row.name in OPCODES and {*OPCODES[row.name].types} == {"f"}
}
