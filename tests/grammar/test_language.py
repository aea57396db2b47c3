import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lark import Token

from ptxgym.envs.elementwise.screen import screen_ptx
from ptxgym.grammar import TABLE, Immediate, Instruction, Kind, Language, SassError, lower, mask
from ptxgym.grammar.code import RESULT, decode, encode
from ptxgym.grammar.immediates import immediate_bits, immediate_text
from ptxgym.grammar.language import GRAMMAR
from ptxgym.grammar.vocabulary import REGISTERS, automaton, terminals_of, vocabulary
from ptxgym.runtime.toolchain import ToolError, assemble
from support.kernels import needs_toolkit
from support.marks import long_except

LANGUAGE = Language()
KINDS = [Kind.WORD, Kind.F32, Kind.F16X2, Kind.BF16X2]


def sampled(arch, count):
    rules = mask.rules_for(LANGUAGE, KINDS, [row for row in TABLE if row.arch <= arch])
    codes, lengths = mask.sample(rules, count, np.random.default_rng(arch))
    for code, length in zip(codes, lengths, strict=True):
        rows = code[:length, RESULT]
        yield code[:length], decode(code[:length], [max(rows[rows < REGISTERS], default=0)], TABLE)


@pytest.mark.parametrize("arch", [75, 90])
def test_sampled_programs_parse_and_survive_printing(arch):
    seen, guards = set(), set()
    for code, program in sampled(arch, 300):
        assert LANGUAGE.parse(str(program)) == program
        np.testing.assert_array_equal(encode(program, TABLE)[0], code)
        seen |= {statement.instruction for statement in program.statements}
        guards |= {x.guard.negated for x in program.statements if x.guard}
    assert seen == {row for row in TABLE if row.arch <= arch}
    assert guards == {False, True}


@needs_toolkit
@pytest.mark.parametrize("arch", long_except([75, 90], 90))
def test_sampled_programs_assemble(arch):
    for _, program in sampled(arch, 150):
        assert assemble(lower(program, 4, 1), arch).startswith(b"\x7fELF")


@needs_toolkit
@pytest.mark.parametrize("row", [row for row in TABLE if row.arch > 75], ids=lambda row: row.name)
def test_an_instruction_needs_the_architecture_that_its_row_names(row):
    ptx = lower(LANGUAGE.parse(f"{row.name} R1{', R0' * len(row.sources)};"), 1, 1)
    assemble(ptx, row.arch)
    with pytest.raises(ToolError, match="requires"):
        assemble(ptx.replace(f"sm_{row.arch}", "sm_75"), 75)


def test_the_automaton_agrees_with_lark():
    words, rng = vocabulary(TABLE), np.random.default_rng(0)
    following = automaton(LANGUAGE.parser, words)
    terminals = [set(terminals_of(LANGUAGE.parser, word)) for word in words]
    reader, state = LANGUAGE.parser.parse_interactive(""), 0
    for _ in range(500):
        accepted = reader.accepts()
        assert (following[state] >= 0).tolist() == [bool(names & accepted) for names in terminals]
        name = rng.choice(sorted(accepted & set().union(*terminals) - {"$END"}))
        reader.feed_token(Token(name, ""))
        state = following[state, next(i for i, names in enumerate(terminals) if name in names)]


def test_our_grammar_has_no_conflict_and_one_that_has_is_refused():
    assert len(Language(GRAMMAR.read_text()).parse("MOV R1, R0;")) == 1
    with pytest.raises(SassError, match="not usable"):
        Language('start: start start | "MOV"')


def test_spellings():
    program = LANGUAGE.parse(
        "\ufeff/* a */ IADD3 R2, R0, R1, RZ; // b\r\n\t@!P0 MUFU.EX2 R3,R2 ; # c\n"
        "FFMA R4, R3, 2, -.5; LOP3 R5, R4, -1, 0xFFFF0000, 202; HADD2 R6, R5, 1.0; RET R6, R2;"
    )
    assert str(program).splitlines() == [
        "IADD3 R2, R0, R1, RZ;",
        "@!P0 MUFU.EX2 R3, R2;",
        "FFMA R4, R3, 2.0, -0.5;",
        "LOP3.LUT R5, R4, -1, 0xffff0000, 0xca;",
        "HADD2 R6, R5, 0x3c003c00;",
        "RET R6, R2;",
    ]
    assert program.statements[2].sources[1] == Immediate(0x40000000)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 2**32 - 1), st.sampled_from([*KINDS, Kind.ANY]))
def test_every_immediate_survives_printing(bits, kind):
    assert immediate_bits(immediate_text(bits, kind), kind) == bits


@pytest.mark.parametrize(
    ("text", "line", "column", "cause"),
    [
        ("MOV R1, R0;\nIADD3 R2, R0 R1, RZ;", 2, 14, "expected ',', found 'R1'"),
        ("IADD R2, R0, R1, R1;", 1, 16, "expected ';', found ','"),
        ("\n\n  POPCC R1, R0;", 3, 3, "an opcode.*did you mean POPC"),
        ("MOV R1, R0", 1, 11, "expected ';', found the end"),
        ("MOV R1, $;", 1, 9, "a number or a register"),
        ("ISETP.LT R1, R0, 1;", 1, 10, "expected a predicate"),
        ("MOV R1, 0x100000000;", 1, 9, "not between"),
        ("LOP3.LUT R1, R0, R0, R0, 256;", 1, 26, "0 and 255"),
        ("MOV R255, R0;", 1, 5, "R0 to R254"),
    ],
)
def test_a_syntax_error_gives_its_place_and_what_was_expected(text, line, column, cause):
    with pytest.raises(SassError, match=f"line {line}, column {column}: .*{cause}"):
        LANGUAGE.parse(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("MOV R1, R0;\nMOV R2, R5;", "line 2: R5 is read"),
        ("@P1 MOV R1, R0;", "P1 is read"),
        ("", "0 results"),
    ],
)
def test_lowering_refuses_a_program_that_reads_nothing(text, cause):
    with pytest.raises(SassError, match=cause):
        lower(LANGUAGE.parse(text), 1, 1)


def test_guards_and_overwritten_inputs(device):
    text = "ISETP.LT P0, R0, RZ; @P0 INEG R0, R0; @!P0 MOV R7, 5; SEL R1, R7, R0, PT; RET R0, R1;"
    x, size, five = np.array([-3, 4], np.int32), np.zeros(2, np.int32), np.ones(2, np.int32)
    device.load(lower(LANGUAGE.parse(text), 1, 2)).kernel("apply")(
        x, size, five, 2, grid=1, block=8
    )
    assert (size.tolist(), five.tolist()) == ([3, 4], [0, 5])


def test_a_row_that_fits_no_rule_is_refused():
    with pytest.raises(ValueError, match="fit no rule"):
        Instruction("BAD", Kind.WORD, (Kind.WORD,), 1, "add.u32 $d, $a, $b;")


@needs_toolkit
@pytest.mark.parametrize(
    ("ptx", "arch", "version"),
    [
        ("min.f32 $d, $a, $b;", 86, "7.1"),
        ("min.xorsign.abs.f32 $d, $a, $b;", 86, "7.2"),
        ("mov.b32 {%h0, %h1}, $a; cvt.f32.bf16 $d, %h0;", 80, "7.1"),
        ("szext.wrap.s32 $d, $a, $b;", 75, "7.6"),
        ("bmsk.clamp.b32 $d, $a, $b;", 80, "7.6"),
        ("add.u16x2 $d, $a, $b;", 90, "8.0"),
        ("max.relu.s32 $d, $a, $b;", 90, "8.0"),
        ("cvt.rn.relu.satfinite.bf16x2.f32 $d, $a, $b;", 80, "8.1"),
        ("fma.rn.oob.f16x2 $d, $a, $b, $a;", 90, "8.1"),
        ("setp.eq.u32 %test, $a, 0; lop3.or.b32 $d|%test, $a, $b, $a, 0x3f, %test;", 75, "8.2"),
    ],
)
def test_a_users_row_gets_the_ptx_version_that_it_needs(ptx, arch, version):
    row = Instruction("MINE", Kind.WORD, (Kind.WORD, Kind.WORD), 2, ptx, arch)
    program = Language(instructions=[row]).parse("MINE R2, R0, R1;")
    for module in (lower(program, 2, 1), screen_ptx([row], [row])):
        assert f".version {version}\n" in module
        assert assemble(module, arch).startswith(b"\x7fELF")
