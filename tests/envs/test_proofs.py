"""A proof is only as good as its rules, so each is held to the CPU device or to NumPy."""

import re
from concurrent.futures import ThreadPoolExecutor
from string import Template

import numpy as np
import pytest

from ptxgym.envs import S32, U32, Task, Verifier
from ptxgym.grammar import TABLE, Body, Kind, Language, lower
from ptxgym.grammar.lowering import SCRATCH, apply_kernel, header
from ptxgym.grammar.ptx import parse_ptx
from support.operands import operand

z3 = pytest.importorskip("z3")

from ptxgym.envs.proofs.execution import Execution  # noqa: E402
from ptxgym.envs.proofs.prover import Prover  # noqa: E402
from ptxgym.envs.proofs.rules import RULES  # noqa: E402
from ptxgym.envs.proofs.terms import Unprovable, joined  # noqa: E402
from ptxgym.envs.proofs.tracing import trace  # noqa: E402

CASES = 192
SYMBOLS = z3.BitVecs("a b c", 32)
INTEGER_KINDS = {Kind.WORD, Kind.ANY, Kind.PREDICATE, Kind.TABLE}


def table_forms():
    for row in TABLE:
        if {row.result, *row.sources} <= INTEGER_KINDS:
            c = "%given" if Kind.PREDICATE in row.sources else "$c"
            d = "%truth" if row.result == Kind.PREDICATE else "$d"
            for table in (0x96, 0xCA, 0x1B) if row.immediate_ptx else (0,):
                yield Template(row.immediate_ptx or row.ptx).safe_substitute(c=c, d=d, table=table)


# Those, and what else nvcc emits. %A and %B are pairs of inputs, and %h0 and %h1 halves of one.
FORMS = [
    *table_forms(),
    *(f"{x}.sat.s32 $d, $a, $b;" for x in ("add", "sub")),
    *(f"or.b32 %t0, $b, 2; {x}.{y}32 $d, $a, %t0;" for x in ("div", "rem") for y in "us"),
    *(f"{x} $d, $a, $b, $c;" for x in ("sad.u32", "sad.s32", "bfe.u32", "bfe.s32", "dp4a.u32.s32")),
    *(f"shf.{x}.clamp.b32 $d, $a, $c, $b;" for x in "lr"),
    *(f"{x} $d, $a;" for x in ("cnot.b32", "bfind.s32", "bfind.shiftamt.u32", "cvt.s32.s8")),
    *(f"{x} $d, $a;" for x in ("cvt.sat.u8.s32", "cvt.sat.s16.u32", "cvt.sat.s8.s32")),
    *(f"{x} $d, %A;" for x in ("popc.b64", "clz.b64", "cvt.u32.u64", "bfind.u64")),
    *(f"{x} %D, %A, %B;" for x in ("add.s64", "mul.hi.u64", "mul.hi.s64", "min.s64", "xor.b64")),
    *(f"{x} %D, %A, $b;" for x in ("shl.b64", "shr.s64", "shr.u64")),
    *(f"setp.{x} %truth, $a, $b, !%given;" for x in ("lo.and.u32", "hs.or.u32", "le.xor.s32")),
    *(f"setp.{x}.u32 %truth, $a, $b;" for x in ("ls", "hi")),
    *("mul.wide.s32 %D, $a, $b;", "mad.wide.u32 %D, $a, $b, %B;", "cvt.s64.s32 %D, $a;"),
    *("mul.wide.s16 $d, %h0, %h1;", "shr.s16 %h0, %h0, $b; cvt.u32.u16 $d, %h0;"),
    *("bfi.b32 $d, $a, $c, $b, 9;", "bfi.b32 $d, $a, $c, 28, $b;", "bfe.s32 $d, $a, 4, $b;"),
    "setp.lt.s32 %truth, $a, $b; xor.pred %truth, %truth, %given; not.pred %truth, %truth;",
    "mov.b32 $d, $a; @%given add.u32 $d, $d, $b; @!%given bra over; not.b32 $d, $d; over:",
    "and.b32 %t0, $b, 3; mov.b32 $d, $a; again: shl.b32 $d, $d, 3; sub.s32 %t0, %t0, 1;"
    "setp.gt.s32 %more, %t0, 0; @%more bra again;",
    ".local .align 4 .b8 room[8]; st.local.u32 [room], $a; st.local.u32 [room+4], $c;"
    "st.local.u8 [room+3], $b; ld.local.s16 $d, [room+2];",
]


def body_of(forms):
    lines = [SCRATCH, ".reg .b64 %A, %B, %D; .reg .pred %given, %truth, %more;"]
    lines += ["mov.b64 %A, {%in0, %in2}; mov.b64 %B, {%in1, %in0}; setp.lt.s32 %given, %in2, 0;"]
    for index, form in enumerate(forms):
        ending = "selp.b32 $d, 1, 0, %truth;" * ("%truth" in form)
        ending += "mov.b64 {%t0, %t1}, %D; mad.lo.u32 $d, %t1, 3, %t0;" * ("%D" in form)
        text = Template(f"{{ mov.b32 {{%h0, %h1}}, $a; {form} {ending} }}")
        lines.append(text.substitute(a="%in0", b="%in1", c="%in2", d=f"%out{index}"))
    return Body("\n".join(lines), 3, len(forms), header(90))


def evaluated(terms, inputs):
    whole, columns = joined([z3.Extract(31, 0, term) for term in terms]), []
    for words in inputs.T.tolist():
        pairs = [(x, z3.BitVecVal(y, 32)) for x, y in zip(SYMBOLS, words, strict=True)]
        number = z3.simplify(z3.substitute(whole, *pairs)).as_long()
        columns.append(np.frombuffer(number.to_bytes(4 * len(terms), "little"), np.uint32))
    return np.array(columns).T


@pytest.fixture(scope="module")
def inputs():
    words = np.array([operand("s32", column)[:CASES] for column in range(3)], np.uint32)
    words[1:, ::3] = [operand("count", column)[:CASES:3] for column in (1, 2)]
    words[1, 1::8] = words[0, 1::8]
    return words


def test_every_rule_gives_what_the_device_gives(device, inputs):
    used = {name for form in FORMS for name in re.findall(r"(\w+)\.\w", form)}
    assert used >= set(RULES)
    ptx = apply_kernel(body_of(FORMS))
    results = np.zeros((len(FORMS), CASES), np.uint32)
    device.load(ptx).kernel("apply")(*inputs, *results, CASES, grid=1, block=CASES)
    terms = Execution(parse_ptx(ptx), SYMBOLS, z3.BoolVal(True), float("1e9")).outputs()
    wrong = (evaluated(terms, inputs) != results).any(1)
    assert [form for form, differs in zip(FORMS, wrong, strict=True) if differs] == []


def masked(x, *_):
    x = x.copy()
    x[x > 9] = 7
    x += 3
    return x


def summed(x, y, _):
    total = np.zeros(len(x), np.uint32)
    for part in (x, y, x):
        total += part
    total.view(np.int32)[...] >>= 1
    return total


REFERENCES = [
    lambda x, y, z: (x + y) * z - 1,
    lambda x, y, z: (x.astype(np.int64) - y) // 3 + x // y,
    lambda x, y, z: [z // (y.view(np.int32) | 1), z % y.view(np.int32), x % y],
    lambda x, y, z: [x << y, x >> y, z >> y.view(np.int32), x >> z, -x, ~z],
    lambda x, y, z: [np.sign(z), np.sign(x), abs(z), np.square(x), np.bitwise_count(z)],
    lambda x, y, z: [x < z, z >= -1, x != -1, (x > y) + (z > 0), np.logical_xor(x, z), ~(x == y)],
    lambda x, y, z: [np.clip(z, -5, 9), np.minimum(x, z), np.select([x < y, z < 0], [x, y], 4)],
    lambda x, y, z: (x[:, None] >> np.arange(0, 32, 4) & 15).sum(axis=1),
    lambda x, y, z: [x.view(np.int8).reshape(-1, 4).max(1), x.byteswap(), z.astype(np.uint8)],
    lambda x, y, z: np.stack([x, y], 1).astype(np.uint16).view(np.uint32)[:, 0],
    lambda x, y, z: [np.frexp(z.astype(np.float64))[1], np.where(z, x, np.zeros_like(x))],
    masked,
    summed,
    lambda x, y, z: x + isinstance(x, np.ndarray),
]


@pytest.mark.parametrize("index", range(len(REFERENCES)))
def test_a_trace_gives_what_numpy_gives(inputs, index):
    x, y, z = inputs[:, :64]
    terms = trace(REFERENCES[index], SYMBOLS, [np.uint32, np.uint32, np.int32])
    with np.errstate(all="ignore"):
        expected = REFERENCES[index](x, y, z.view(np.int32))
    expected = [x.astype(np.uint32) for x in (expected if type(expected) is list else [expected])]
    np.testing.assert_array_equal(evaluated(terms, inputs[:, :64]), expected)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x if x.any() else x + 1,
        lambda x: np.array([int(v) for v in x]),
        lambda x: x - x.min(),
        lambda x: np.arange(8)[x & 7],
        lambda x: (x / 2).astype(np.uint32),
    ],
)
def test_a_reference_that_needs_values_is_not_traced(reference):
    with pytest.raises(Unprovable):
        trace(reference, SYMBOLS[:1], [np.uint32])


def proof(task, text, seconds=20):
    program = Language().parse(text)
    return Prover(task, seconds).prove(parse_ptx(lower(program, len(task.inputs), 1)))


def test_a_proof_uses_the_range_and_the_precondition():
    halve = "SHR.U32 R1, R0, 1;"
    assert proof(Task(lambda x: x // 2, [S32(0, 2**30)], [S32()]), halve).proved
    assert proof(Task(lambda x: x // 2, [S32()], [S32()], where=lambda x: x >= 0), halve).proved
    assert proof(Task(lambda x: x // 2, [S32(-1, 2**30)], [S32()]), halve).suspect == (2**32 - 1,)


def test_a_proof_says_what_stopped_it():
    plain = Task(lambda x: x, [U32()], [U32()])
    two_faced = Task(lambda x: x + (len(x) > 5), [U32()], [U32()])
    hard = Task(lambda x, y: x // (y | 1) * (y | 1) + x % (y | 1), [U32()] * 2, [U32()])
    assert "did not show" in proof(plain, "MUFU.RCP R1, R0;").obstacle
    assert "behaves otherwise" in proof(two_faced, "MOV R1, R0;").obstacle
    assert "gave up" in proof(hard, "MOV R2, R0;", seconds=0.2).obstacle


def test_one_wrong_input_in_four_billion_is_caught(device):
    task = Task(lambda x: x ^ (x >> 1), [U32()], [U32()])
    right = "SHR.U32 R1, R0, 1; LOP.XOR R2, R0, R1;"
    wrong = right + "ISETP.EQ P0, R0, 0x9e3779b9; @P0 IADD R2, R2, 1;"
    with Verifier(task, device) as verifier:
        assert verifier.check(right).evidence.level == "proved"
        assert verifier.check(wrong, seed=0, prove=False).right
        for text in (wrong, lower(Language().parse(wrong), 1, 1)):
            assert verifier.check(text, seed=0).counterexample.words == (0x9E3779B9,)


def test_verifiers_in_several_threads_all_prove(cpu):
    def proved(count):
        task = Task(lambda x: (x >> count) ^ x, [U32()], [U32()])
        with Verifier(task, cpu) as verifier:
            program = f"SHR.U32 R1, R0, {count}; LOP.XOR R2, R1, R0; RET R2;"
            return [verifier.check(program).evidence.level for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(proved, range(1, 5))) == [["proved"] * 3] * 4
