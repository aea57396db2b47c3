"""PTX that is lifted into our language, or put to z3, must give what the device gives."""

import os
import re
import time

import numpy as np
import pytest

from ptxgym.envs import F32, S32, U32, Task
from ptxgym.envs.lifting.lift import UNBOUNDED, lift_body, lift_task
from ptxgym.envs.tasks.inputs import edge_inputs, random_inputs
from ptxgym.grammar import Body, Language, lower_body
from ptxgym.grammar.lowering import apply_kernel, header
from ptxgym.grammar.ptx import parse_ptx
from support.conformance import KEPT, is_approximate, recorded, slots
from support.forms import bits_of
from support.marks import long_except
from support.operands import operand
from support.random_ptx import random_body, random_types, run_body

EFFORT = int(os.environ.get("PTXGYM_FUZZ", 1))
RECORDED = recorded()
FORMS = [x for x in RECORDED if not re.search(r"sync|\[%|%ctaid", x) and not is_approximate(x)]
SOME_FORMS = FORMS[:: 1 if EFFORT > 1 else 5]


def shaped(inputs, outputs, **options):
    return Task(lambda *_: None, inputs, outputs, **options)


def body_of(form):
    """Each operand is two words of the input, and each result two of the output."""
    before, after, counts = [".reg .b64 %all;"], [], {"$": 0, "=": 0}

    def register(found):
        mark, bits, at = found[1], bits_of(found[2]), counts[found[1]]
        name, counts[mark] = f"%{'a' if mark == '$' else 'd'}{at}", at + 1
        before.append(f".reg .{'pred' if bits == 1 else f'b{bits}'} {name};")
        if mark == "$":
            take = f"cvt.u{bits}.u64 {name}, %all;" if bits > 1 else f"setp.ne.u64 {name}, %all, 0;"
            before.append(f"mov.b64 %all, {{%in{2 * at}, %in{2 * at + 1}}}; {take}")
        else:
            give = f"cvt.u64.u{bits} %all, {name};" if bits > 1 else f"selp.u64 %all, 1, 0, {name};"
            after.append(f"{give} mov.b64 {{%out{2 * at}, %out{2 * at + 1}}}, %all;")
        return name

    text = re.sub(r"([$=])(\w+)", register, form)
    return Body(
        " ".join([*before, text + ";", *after]), 2 * counts["$"], 2 * counts["="], header(90)
    )


def as_words(columns):
    return np.array([y[:KEPT] for x in columns for y in (x, x >> np.uint64(32))]).astype(np.uint32)


def cases(form):
    """The operands, and what the H100 made of them."""
    operands = [operand(type_, at) for at, type_ in enumerate(slots(form, "$"))]
    return as_words(operands), as_words(RECORDED[form][1])


@pytest.mark.long
def test_lifted_instructions_give_the_recorded_answers(cpu):
    """All programs run in one kernel, each on its own words."""
    lines, inputs, wanted, lifted = [], [], [], []
    for form in SOME_FORMS:
        body = body_of(form)
        if body.inputs <= 8 and (
            program := lift_body(
                shaped([U32()] * body.inputs, [U32()] * body.outputs), body
            ).program
        ):
            text = lower_body(program, body.inputs, body.outputs).text
            starts = {"in": len(inputs), "out": len(wanted)}
            lines.append(
                re.sub(r"%(in|out)(\d+)", lambda x, s=starts: f"%{x[1]}{s[x[1]] + int(x[2])}", text)
            )
            for side, words in zip((inputs, wanted), cases(form), strict=True):
                side += list(words)
            lifted += [form] * body.outputs
    moves = [f"ld.global.b32 %in{at}, [%in+{4 * KEPT * at}];" for at in range(len(inputs))]
    moves += [f"{{\n{text}\n}}" for text in lines]
    moves += [f"st.global.b32 [%out+{4 * KEPT * at}], %out{at};" for at in range(len(wanted))]
    ptx = f"""{header(90)}.entry all(.param .u64 in, .param .u64 out) {{
        .reg .b32 %in<{len(inputs)}>, %out<{len(wanted)}>, %lane; .reg .b64 %in, %out;
        mov.u32 %lane, %tid.x; ld.param.u64 %in, [in]; ld.param.u64 %out, [out];
        mad.wide.u32 %in, %lane, 4, %in; mad.wide.u32 %out, %lane, 4, %out;
        {" ".join(moves)} }}"""
    got = np.zeros_like(wanted)
    cpu.load(ptx).kernel("all")(np.array(inputs), got, grid=1, block=KEPT)
    assert [x for x, wrong in zip(lifted, (got != wanted).any(1), strict=True) if wrong] == []
    assert len(set(lifted)) > 0.4 * len(SOME_FORMS)


@pytest.fixture(scope="module")
def in_z3():
    """The values of a body's terms, or None if an instruction in it has no rule."""
    z3 = pytest.importorskip("z3")
    from ptxgym.envs.proofs.equivalence import evaluated
    from ptxgym.envs.proofs.execution import Execution

    def values(body, inputs, ranges=()):
        symbols = [z3.BitVec(f"input{at}", 32) for at in range(body.inputs)]
        module = parse_ptx(apply_kernel(body))
        execution = Execution(module, symbols, z3.BoolVal(True), time.monotonic() + 600, ranges)
        terms, steps = execution.outputs(), execution.terms.values()
        if not any(x.num_args() and x.decl().kind() == z3.Z3_OP_UNINTERPRETED for x in steps):
            return np.array(evaluated(terms, symbols, inputs)).T
        return None

    return values


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.long)])
def test_the_provers_rules_give_the_recorded_answers(in_z3, step):
    results = {form: in_z3(body_of(form), cases(form)[0][:, ::step]) for form in SOME_FORMS}
    known = [form for form, got in results.items() if got is not None]
    assert [form for form in known if (results[form] != cases(form)[1][:, ::step]).any()] == []
    assert len(known) > 0.5 * len(SOME_FORMS)


def random_case(seed):
    rng = np.random.default_rng(seed)
    task, body = shaped(random_types(rng), [U32()] * 2), random_body(rng)
    edges = rng.permutation(edge_inputs(task, rng), axis=1)[:, :256]
    return task, body, np.hstack([random_inputs(task, rng, 256), edges])


@pytest.mark.parametrize("first", long_except(range(0, 24 * EFFORT, 12), 0))
def test_random_ptx_is_lifted_and_modelled_as_the_device_runs_it(cpu, in_z3, first):
    lifted = 0
    for seed in range(first, first + 12):
        task, body, inputs = random_case(seed)
        wanted, ranges = run_body(cpu, body, inputs), [x.word_range for x in task.inputs]
        np.testing.assert_array_equal(
            in_z3(body, inputs[:, ::16], ranges), wanted[:, ::16], f"seed {seed}"
        )
        if program := lift_body(task, body).program:
            assert Language().parse(str(program)) == program
            got, lifted = run_body(cpu, lower_body(program, 2, 2), inputs), lifted + 1
            np.testing.assert_array_equal(got, wanted, f"seed {seed}")
    assert lifted >= 6


def looping(step, test="setp.ne.u32 %p, %x, 0;"):
    text = f"mov.b32 %x, %in0; mov.b32 %out0, 0; again: {test} @!%p bra end; {step}"
    text += "add.u32 %out0, %out0, 1; bra again; end:"
    return Body(f".reg .b32 %x, %y; .reg .pred %p; {text}", 1, 1, header(90))


@pytest.mark.parametrize(
    ("step", "type_", "bounded"),
    [
        ("shr.u32 %x, %x, 1;", U32(), True),
        ("sub.u32 %y, %x, 1; and.b32 %x, %x, %y;", U32(), True),
        ("div.u32 %x, %x, 10;", U32(), True),
        ("sub.u32 %x, %x, 1;", U32(0, 20), True),
        ("sub.u32 %x, %x, 1;", U32(), False),
        ("sub.u32 %x, %x, 2;", U32(0, 20), False),
    ],
)
def test_a_loop_is_unrolled_if_it_must_end(cpu, step, type_, bounded):
    task, body = shaped([type_], [U32()]), looping(step)
    lifted, inputs = lift_body(task, body), random_inputs(task, np.random.default_rng(0), 200)
    assert lifted.obstacle == ("" if bounded else UNBOUNDED)
    if bounded:
        got = run_body(cpu, lower_body(lifted.program, 1, 1), inputs)
        np.testing.assert_array_equal(got, run_body(cpu, body, inputs))


@pytest.mark.parametrize("count", [256, 257])
def test_the_limit_is_256_instructions_and_registers_are_used_again(cpu, count):
    steps = "".join(f"mad.lo.u32 %out0, %out0, %in0, {at + 1};" for at in range(count))
    body = Body("mov.b32 %out0, %in0;" + steps, 1, 1, header(90))
    lifted, inputs = lift_body(shaped([U32()], [U32()]), body), np.arange(99, dtype=np.uint32)[None]
    assert lifted.obstacle == "it is longer than 256 instructions" * (count > 256)
    if lifted.program:
        again = lower_body(Language().parse(str(lifted.program)), 1, 1)
        np.testing.assert_array_equal(run_body(cpu, again, inputs), run_body(cpu, body, inputs))


def test_doubles_become_floats_only_within_a_tolerance():
    text = ".reg .b64 %d; cvt.f64.f32 %d, %in0; mul.f64 %d, %d, 0.1; cvt.rn.f32.f64 %out0, %d;"
    body = Body(text, 1, 1, header(90))
    assert "double" in lift_body(shaped([F32()], [F32()]), body).obstacle
    assert "FMUL R1, R0, 0.1;" in str(lift_body(shaped([F32()], [F32()], rtol=1e-6), body).program)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, y: x % 3,
        lambda x, y: np.where(y < 0, x // 7, np.bitwise_count(x)).astype(np.uint32),
        lambda x, y: (x.astype(np.uint64) * 0x9E3779B97F4A7C15 >> 40).astype(np.uint32),
        lambda x, y: (y % 5 + y // -3 + np.clip(y, -9, 9)).view(np.uint32),
        lambda x, y: (x > y) | (x.byteswap() == 1),
    ],
)
def test_a_numpy_reference_is_lifted(cpu, reference):
    pytest.importorskip("z3")
    task = Task(reference, [U32(), S32()], [U32()])
    inputs = edge_inputs(task, np.random.default_rng(0))
    got = run_body(cpu, lower_body(lift_task(task).program, 2, 1), inputs)
    np.testing.assert_array_equal(got, task.expected(inputs))
