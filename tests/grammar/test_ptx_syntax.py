import contextlib
import random
import re

import pytest

from ptxgym.grammar import Language, SassError
from ptxgym.grammar.ptx import PtxError, parse_ptx
from ptxgym.runtime.cpu.image import translate
from ptxgym.runtime.cpu.jit import host, machine_for, optimise
from support.kernels import HEADER, module

SAMPLE = module(
    """.shared .align 4 .b8 tile[64]; .local .u32 own[2]; .reg .f32 %f<3>;
    L: ld.global.v2.u32 {%r2, %r3}, [%mine+8]; st.shared.u32 [tile+4], %r2; bar.sync 0;
    shfl.sync.bfly.b32 %r4|%p1, %r3, 1, 31, -1; atom.add.u32 %r5, [%out], (1 << 2) + 1;
    { .param .b32 x; st.param.b32 [x], %r5; call (%r6), f, (x); } cvt.rn.f32.u32 %f0, %r6;
    fma.rn.f32 %f1, %f0, 0f3f800000, 2.5; setp.lt.and.u32 %p0, %r4, 9, !%p1; @%p0 bra L;""",
    """.const .u32 c[2] = {1, 2}; .global .u64 p = generic(c)+4;
    .func (.reg .u32 y) f(.param .b32 x) { ld.param.u32 y, [x]; ret; }""",
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<html>", "line 1: expected '.version'"),
        (HEADER + "/* open", "line 4: a comment is not closed"),
        (HEADER + ".entry k() { ret;", "found the end"),
        (HEADER + ".entry k() {\n mov.u32 a, b\n ret; }", "line 5: mov: expected ','"),
        (HEADER + ".entry k() " + "{" * 100, "nested deeper"),
        (HEADER + ".global .u32 x = " + "(" * 100, "nested deeper"),
        (HEADER + ".global .u32 x = 1 / 0;", "bad constant"),
        (HEADER + ".global .u33 x;", ".u33"),
        (HEADER + ".entry k() {}\n.entry k() {}", "line 5: k is defined twice"),
        (HEADER + " " * (16 << 20), "longer than the limit"),
    ],
    ids=range(10),
)
def test_bad_syntax_is_named(text, cause):
    with pytest.raises(PtxError, match=re.escape(cause)):
        parse_ptx(text)


def mutants(text, count):
    rng, parts = random.Random(0), re.findall(r"[%.]?\w+|\s+|.", text)
    solid = [index for index, part in enumerate(parts) if part.strip()]
    for _ in range(count):
        changed = list(parts)
        place = rng.choice(solid)
        alike = [
            parts[index]
            for index in solid
            if parts[index][0].isalnum() == parts[place][0].isalnum()
        ]
        changed[place] = rng.choice(["", rng.choice(alike), rng.choice(alike), "-" + "9" * 18])
        yield "".join(changed)


def test_mutated_ptx_compiles_or_is_refused():
    machine, accepted = machine_for(host()), 0
    for text in mutants(SAMPLE, 1500):
        with contextlib.suppress(PtxError):
            for unit in translate(text)[1].values():
                optimise(str(unit), machine, host())
            accepted += 1
    assert 50 < accepted < 1000


def test_mutated_programs_parse_or_are_refused():
    language, accepted = Language(), 0
    for text in mutants("ISETP.LT P0, R0, 1; @!P0 LOP3.LUT R1, R0, -2, 1.5, 0xca; RET R1;", 500):
        with contextlib.suppress(SassError):
            assert language.parse(str(language.parse(text))) == language.parse(text)
            accepted += 1
    assert 10 < accepted < 400
