"""The exports agree with the original for every input, also outside the task's range."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ptxgym import agents
from ptxgym.cli import main
from ptxgym.envs import BF16, F16, F32, S32, U32, BF16x2, F16x2, Task, find_task
from ptxgym.envs.exports import cuda_header, function_name, header_body, triton_snippet
from ptxgym.envs.tasks.guards import branching
from ptxgym.envs.tasks.inputs import edge_inputs, random_inputs
from ptxgym.envs.tasks.ranges import without_ranges
from ptxgym.envs.tasks.signatures import plain_signature
from ptxgym.envs.tasks.sources.wrapping import cuda_body
from ptxgym.grammar import Body, Language
from ptxgym.grammar.lowering import apply_kernel, header
from ptxgym.runtime.toolchain import assemble
from support.kernels import needs_toolkit

SOURCE = """
__device__ float wave(float x) { return sinf(x); }
__device__ __noinline__ float square(float x) { return x * x; }
__device__ __noinline__ float fourth(float x) { return square(square(x)); }
__device__ void powers(float x, float* y) { y[0] = fourth(x); y[1] = square(x); }
__device__ unsigned seventh(long long n) { return n / 7; }
__device__ float softsign(float x) { return x / (1.0f + fabsf(x)); }
__device__ int quotient(int n) { return n / 56; }
"""
LIBRARY = f"""{header(75)}.const .b32 steps[2] = {{3, 5}};
.func (.reg .b32 %out0) step(.reg .b32 %in0) {{
    .reg .b64 %at; .reg .b32 %odd;
    and.b32 %odd, %in0, 1; mov.u64 %at, steps; mad.wide.u32 %at, %odd, 4, %at;
    ld.const.b32 %odd, [%at]; add.u32 %out0, %in0, %odd; ret;
}}
.func (.param .b32 y) hop(.param .b32 x) {{
    .reg .b32 %x; .reg .pred %large;
    ld.param.b32 %x, [x]; call (%x), step, (%x);
    setp.gt.u32 %large, %x, 1000; @%large call (%x), step, (%x);
    st.param.b32 [y], %x; ret;
}}"""
MARK = 0x12345678


@pytest.fixture(autouse=True)
def among_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.cu").write_text(SOURCE)
    Path("mine.ptx").write_text(LIBRARY)


def results(device, body, words):
    outputs = np.zeros((body.outputs, words.shape[1]), np.uint32)
    kernel = device.load(apply_kernel(body)).kernel("apply")
    kernel(*words, *outputs, words.shape[1], grid=-(-words.shape[1] // 128), block=128)
    return outputs


def inputs_on_both_sides(task):
    rng, wide = np.random.default_rng(0), without_ranges(task)
    edges = edge_inputs(task, rng)
    drawn = [random_inputs(x, rng, 1000) for x in (task, wide)]
    words = np.hstack([edges, edges + 1, edges - 1, edge_inputs(wide, rng), *drawn])
    return np.ascontiguousarray(words[:, wide.admits(words)])


def triton_body(task, snippet):
    """Its assembly, with operands in place of Triton's `$0` and so on."""
    inputs, outputs = len(task.inputs), len(task.outputs)
    operands = [*(f"%out{n}" for n in range(outputs)), *(f"%in{n}" for n in range(inputs))]
    text = re.search(r'(?s)asm="""(.*?)"""', snippet)[1]
    assert "%" not in text and not re.search(r"\$\D", text)
    text = re.sub(r"\$(\d+)", lambda found: operands[int(found[1])], text)
    return Body(text, inputs, outputs, header(80, "8.0"))


RANGES = [(-8, 8), (-1, 3), (0, 5), (0.5, 2), (-7, -2), (-3, 0), (-np.inf, np.inf)]
TYPES = [type_(*ends) for type_ in (F32, F16x2) for ends in RANGES]
TYPES += [F16(-1, 3), BF16(-8, 8), BF16x2(-8, 8), U32(0, 9), U32(7, 2**31), S32(-5, 9)]


@pytest.mark.parametrize("type_", TYPES, ids=repr)
def test_the_guard_passes_exactly_the_inputs_in_range(device, type_):
    task = Task(lambda x: x, [type_], [type_])
    body = branching(task, Body("mov.b32 %out0, 1;", 1, 1, header(75)), "mov.b32 %out0, 0;")
    words = inputs_on_both_sides(task)
    np.testing.assert_array_equal(results(device, body, words)[0], task.admits(words))


@needs_toolkit
@pytest.mark.parametrize(
    ("name", "ranges"),
    [
        ("mine.cu:wave", [(-3, 3)]),  # with a table, and local memory
        ("mine.cu:powers", [(0, 2)]),  # with calls inside calls, and a pointer
        pytest.param("mine.cu:seventh", [(-5, 2**33)], marks=pytest.mark.long),
        ("mine.ptx:hop", [(0, 100)]),
    ],
)
def test_both_exports_leave_the_inputs_outside_to_the_original(device, name, ranges):
    task = find_task(name, ranges=ranges, device=device)
    first = len(task.inputs)
    moves = (f"MOV R{first + n}, {MARK};" for n in range(len(task.outputs)))
    program, words = Language().parse("".join(moves)), inputs_on_both_sides(task)
    expected = np.where(task.admits(words), MARK, task.origin.run(words))
    assert np.bincount(task.admits(words)).min() > 100
    in_triton = triton_body(task, triton_snippet(task, program, "", arch=device.arch))
    for body in (header_body(task, cuda_header(task, program, ""), device.arch), in_triton):
        for type_, got, wanted in zip(
            task.outputs, results(device, body, words), expected, strict=True
        ):
            np.testing.assert_array_equal(type_.values(got), type_.values(wanted.astype("u4")))
    twice = Body(in_triton.text * 2, first, in_triton.outputs, in_triton.header)
    assert assemble(apply_kernel(twice), 80)
    bare = triton_body(task, triton_snippet(task, program, "", guard=False))
    assert (results(device, bare, words) == MARK).all()


@needs_toolkit
def test_a_built_in_task_falls_back_on_its_baseline(device):
    task, x = find_task("gelu"), np.float32([1, 16, -1e30, np.inf, np.nan])
    text = cuda_header(task, Language().parse("MOV R1, 42.0;"), "", arch=device.arch)
    signature = plain_signature(task.inputs, task.outputs)
    body = cuda_body(text, function_name(task), signature, device.arch, ())
    got = results(device, body, x.view("u4")[None]).view("f4")[0]
    np.testing.assert_array_equal(got, [42, 16, 0, np.inf, np.nan])


def test_without_an_original_in_ptx_the_result_outside_is_nan(device):
    task, x = Task(np.abs, [F32(0, 8)], [F32()]), np.float32([3, -3, 9])
    snippet = triton_snippet(task, Language().parse("MOV R1, R0;"), "")
    got = results(device, triton_body(task, snippet), x.view("u4")[None]).view("f4")[0]
    np.testing.assert_array_equal(got, [3, np.nan, np.nan])
    assert "returns NaN outside the range" in snippet


def trained(task, sass, **options):
    Path("start.sass").write_text(sass)
    fixed = {"agent": "random", "evaluations": 1, "proof_seconds": 0, "progress": False}
    return agents.train(task, start="start.sass", device="cpu", **fixed, **options)


def test_a_constant_is_rounded_if_the_program_then_needs_no_guard(cpu):
    task = Task(lambda x: x / (1 + np.exp(-x)), [F32(-8, 8)], [F32()], atol=1e-3)
    sass = "FMUL R1, R0, 0.5; MUFU.TANH R2, R1; FFMA R3, R2, 0.50003, 0.5; FMUL R4, R3, R0;"
    report = trained(task, sass)
    assert "R2, 0.5, 0.5" in report.sass and not report.guarded
    assert "no guard is needed" in str(report)
    body = triton_body(task, (report.folder / "best_triton.py").read_text())
    x = np.float32([1e4, -1e4, np.inf, np.nan])
    got = results(cpu, body, x.view("u4")[None]).view("f4")[0]
    np.testing.assert_array_equal(got, [1e4, 0, np.inf, np.nan])


@needs_toolkit
@pytest.mark.long
def test_the_verdict_counts_the_guard_and_a_flag_drops_it(capsys):
    task = find_task("mine.cu:softsign", ranges=[(-0.01, 0.01)], atol=1e-3, device="cpu")
    safe, bare = (trained(task, "FMUL R1, R0, 0.99;", guard=x) for x in (True, False))
    assert safe.guarded and "with its range guard" in safe.verdict and not safe.keep_yours
    assert not bare.guarded and "nothing is promised" in (bare.folder / "best.cuh").read_text()
    assert safe.cycles["ours"] > bare.cycles["ours"] + 2
    check = ["check", "mine.cu:softsign", "--atol", "1e-3", "--proof-seconds", "0", "--json"]
    for report, status in ((safe, "right"), (bare, "wrong")):
        main([*check, str(report.folder / "best.cuh"), "--device", "cpu"])
        assert json.loads(capsys.readouterr().out)["status"] == status


@needs_toolkit
@pytest.mark.long
def test_a_gain_that_the_guard_uses_up_is_no_gain():
    task = find_task("mine.cu:quotient", ranges=[(0, 2**20)], device="cpu")
    reports = [trained(task, "IMUL.HI.U32 R1, R0, 0x4924940;", guard=x) for x in (True, False)]
    assert [report.keep_yours for report in reports] == [True, False]
