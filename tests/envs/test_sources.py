"""A user's function comes in from CUDA or PTX, and a program goes back out."""

import json

import numpy as np
import pytest

from ptxgym import envs
from ptxgym.envs import F32, S32, U32, BF16x2, F16x2, Task, TaskError, Verifier, find_task
from ptxgym.envs.exports import cuda_header, function_name, triton_snippet
from ptxgym.envs.speed.calibration import COSTS, calibrate, read_costs, repeating
from ptxgym.envs.speed.race import advice, cuda_body
from ptxgym.envs.speed.timing import BodyTimer
from ptxgym.envs.tasks.inputs import random_inputs
from ptxgym.envs.tasks.loading import run_file
from ptxgym.envs.tasks.sources.running import Runner
from ptxgym.files import FileError
from ptxgym.grammar import TABLE, Language, lower_body
from support.kernels import needs_toolkit

CUDA = """
#include "offset.h"  // é
__device__ bool unpack(unsigned char scale, unsigned q, __half2* out, __nv_bfloat162& pair) {
    for (int i = 0; i < WORDS; i++)
        out[i] = __floats2half2_rn((q >> 4 * i & 15) - OFFSET, (q >> 4 * i + 16 & 15) - OFFSET);
    pair = __floats2bfloat162_rn(0, scale);
    return scale > 9;
}
__device__ double wide(double x) { return x; }
__global__ void kernel(float* p) { __shared__ float s[2]; s[threadIdx.x] = *p; *p = s[1]; }
"""
UNPACK = """
ISETP.GT P0, R0, 9; SEL R2, 1, RZ, P0;
LOP3 R3, R1, 0xf000f, 0x64006400, 0xea; HADD2 R3, R3, -1032;
LOP3 R4, R1, 0xf000f0, 0x54005400, 0xea; HADD2 R4, R4, -72;
I2F R5, R0; RET R2, R3, R4, R5;
"""
PTX = """.version 7.0
.target sm_70
.address_size 64
.func (.reg .s32 r) negate(.reg .s32 x) { neg.s32 r, x; ret; }
.visible .func (.param .b32 r) _Z5splitjPj(.param .b32 x, .param .b64 high) {
    .reg .b32 %x, %y; .reg .b64 %p;
    ld.param.u32 %x, [x]; ld.param.u64 %p, [high];
    shr.u32 %y, %x, 16; st.u32 [%p], %y;
    call (%y), negate, (%x); st.param.b32 [r], %y; ret;
}
.func (.param .f32 r) twice(.param .f32 x) {
    .reg .f32 %x; ld.param.f32 %x, [x]; add.f32 %x, %x, %x; st.param.f32 [r], %x; ret;
}
.func (.reg .f64 r) wide(.reg .f64 x) { mov.f64 r, x; ret; }
.func (.reg .u32 r) lane(.reg .u32 x) { mov.u32 r, %laneid; ret; }
.entry apply() { ret; }
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my headers").mkdir()
    (tmp_path / "my headers" / "offset.h").write_text("#define OFFSET 8.0f\n")
    (tmp_path / "mine.cu").write_bytes(CUDA.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "mine.ptx").write_text(PTX)
    return tmp_path


@needs_toolkit
def test_a_cuda_function_comes_in_and_goes_back_with_its_own_parameters(files, device):
    task = find_task("mine.cu:unpack", include=["my headers"], define=["WORDS=2"], device=device)
    assert task.inputs == [U32(0, 255), U32()]
    assert task.outputs == [U32(0, 1), F16x2(), F16x2(), BF16x2()]
    expected = [[1], [[-7, 7]], [[-6, -8]], [[0, 10]]]
    assert [
        x.tolist() for x in task.expected(np.array([[10], [0x000F0021]], np.uint32))
    ] == expected

    text = cuda_header(task, Language().parse(UNPACK), "tested")
    assert (
        "bool unpack_fast(unsigned char x0, unsigned x1, __half2* y1, __nv_bfloat162& y2)" in text
    )
    body = cuda_body(text, "unpack_fast", task.origin.signature, device.arch, ())
    words = random_inputs(task, np.random.default_rng(0), 1000)
    wanted = [x.words(y) for x, y in zip(task.outputs, task.expected(words), strict=True)]
    np.testing.assert_array_equal(Runner("it", body, device).words(words), wanted)


def test_a_ptx_function_is_a_reference_that_proofs_can_use(files, device):
    pytest.importorskip("z3")
    task = find_task("mine.ptx:split", device=device)
    right = "INEG R1, R0; PRMT R2, R0, 0x4432, RZ;"
    wrong = right + "ISETP.EQ P0, R0, 0x12345678; @P0 MOV R2, RZ;"
    verdicts = envs.score(task, [right, wrong], device)
    assert verdicts[0].evidence.level == "proved"
    assert verdicts[1].counterexample.words == (0x12345678,)


def test_options_change_a_task(files):
    task = find_task("mine.ptx:twice", ranges=[(-2, 2)], atol=0.01, ban=["FADD"], device="cpu")
    assert (task.inputs, task.atol, task.banned) == ([F32(-2, 2)], 0.01, ("FADD",))
    assert task.expected(np.float32([[1.5]]).view(np.uint32))[0].tolist() == [3]
    assert find_task("max", ranges=[(0, 9), (1, 5)]).inputs == [U32(0, 9), U32(1, 5)]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("mine.ptx", {}, "name one .func"),
        ("mine.ptx:wide", {}, "64 bits"),
        ("mine.ptx:lane", {}, "thread's index"),
        ("mine.ptx:twice", {"types": ["f32"]}, "needs 2 of"),
        ("mine.ptx:twice", {"define": ["A"]}, "go with a .cu"),
        ("missing.cu:f", {}, "No such file"),
        ("mine.cu", {}, "name a __device__ function"),
        ("mine.cu:kernel", {}, "is a kernel"),
        ("mine.cu:f(); evil", {}, "not the name"),
        ("mine.cu:wide", {"define": ["A\n#include <x>"]}, "-D takes"),
        ("mine.cu:wide", {"include": ["nowhere"]}, "not a folder"),
        pytest.param(
            "mine.cu:unpack", {"define": ["WORDS=2"]}, "OFFSET.*offset.h", marks=needs_toolkit
        ),
        pytest.param(
            "mine.cu:wide",
            {"include": ["my headers"], "define": ["WORDS"]},
            "is double",
            marks=needs_toolkit,
        ),
        ("max", {"ranges": [(0, 1)] * 3}, "one for each"),
        ("max", {"atol": 1}, "float outputs"),
    ],
)
def test_what_cannot_be_handled_is_named(files, name, options, cause):
    with pytest.raises(TaskError, match=cause):
        find_task(name, device="cpu", **options)


def test_a_float_report_gives_the_worst_input_and_what_lies_outside(device):
    task = Task(lambda x: np.maximum(x, 0), [F32(-1, 2)], [F32()], atol=0.1)
    (verdict,) = envs.score(task, ["FMAX R1, R0, RZ; FMIN R2, R1, 1.9375;"], device)
    assert (verdict.evidence.max_error, verdict.evidence.worst_input) == (
        1 / 16,
        ("2.0 (0x40000000)",),
    )
    outside = {x.inputs: (x.got, x.reference, x.agrees) for x in verdict.evidence.outside}
    assert outside["nan"] == ("0", "nan", False)
    assert (outside["inf"], outside["3.5"]) == (("1.9375", "inf", False), ("1.9375", "3.5", False))
    assert outside["-inf"][2] and "nan gives 0, where the reference gives nan" in str(verdict)


def test_a_gain_within_the_noise_is_no_reason_to_switch():
    def verdict(ours, spread=0.01):
        peers = {"slow": {"seconds": 9, "spread": 0, "right": True}}
        peers["wrong"] = {"seconds": 0.1, "spread": 0, "right": False}
        peers["fast"] = {"seconds": 1, "spread": 0.01, "right": True}
        return advice({"seconds": ours, "spread": spread, "peers": peers})

    assert verdict(0.5).startswith("the gain over fast is 100%")
    assert all(
        x.startswith("keep your own") for x in (verdict(0.99), verdict(2), verdict(0.9, 0.2))
    )


def test_the_memory_bound_kernel_computes_every_element(cpu):
    with Verifier(Task(lambda x, y: [x - y, x], [U32()] * 2, [U32()] * 2), cpu) as verifier:
        body = lower_body(Language().parse("ISUB R2, R0, R1; RET R2, R0;"), 2, 2)
        module = cpu.load(BodyTimer(verifier).streaming(body, 2048))
    samples = np.random.default_rng(0).integers(2**32, size=(2, 1024), dtype=np.uint32)
    for fill in (1, 0):
        module.kernel("stream")(samples, fill, grid=2, block=256)
    x, y = np.tile(samples, 2)
    arrays = module.variable("ptxgym_arrays").numpy().view(np.uint32).reshape(4, -1)
    np.testing.assert_array_equal(arrays, [x, y, x - y, x])


def test_the_calibration_kernel_repeats_its_instruction(cpu):
    data = np.random.default_rng(0).integers(2**32, size=(512, 8), dtype=np.uint32)
    x = data[:256].T.copy()
    for at in range(2 * 64):
        x[at % 8] = x[(at + 3) % 8] + x[(at + 5) % 8]
    (row,) = (row for row in TABLE if row.name == "IADD")
    cpu.load(repeating(row)).kernel("repeat")(data, 2, grid=1, block=256)
    np.testing.assert_array_equal(data[256:], x.T)


def test_calibration_finds_the_special_function_unit_slower(gpu, tmp_path):
    COSTS.write_json(tmp_path / "costs.json", calibrate(gpu))
    costs, arch = read_costs(tmp_path / "costs.json")
    assert arch == gpu.arch and costs["MUFU.EX2"] > 3 * costs["FFMA"]


@pytest.mark.parametrize("costs", [{"FFMA": -1}, {"FFMA": "1"}, {"NOPE": 1}, None])
def test_damaged_costs_are_refused(tmp_path, costs):
    (path := tmp_path / "costs.json").write_text(
        json.dumps(COSTS.stamp({"costs": costs, "arch": 90}))
    )
    with pytest.raises(FileError, match=r"costs\.json"):
        read_costs(path)


@pytest.mark.parametrize("name", ['9 "a"\n*/ b', "é", "a\\"])
def test_a_tasks_name_cannot_break_out_of_an_export(name):
    task, program = Task(lambda x: x, [U32()], [U32()], name=name), Language().parse("MOV R1, R0;")
    assert function_name(task).isidentifier() and function_name(task).isascii()
    compile(triton_snippet(task, program, "tested"), "snippet", "exec")
    assert name not in cuda_header(task, program, "tested")


@pytest.mark.parametrize(
    ("reference", "text", "pack"),
    [
        (lambda x: x + x, "HADD2 R1, R0, R0;", 2),
        (np.abs, "LOP.AND R1, R0, 0x7fff7fff;", 2),
        (lambda x: x[:, ::-1], "PRMT R1, R0, R0, 0x1032;", 1),
        (lambda x: x * [1, 2], "HMUL2 R1, R0, 0x40003c00;", 1),
        (lambda x: np.where(x[:, 1:] == 3.140625, 0, x), "LOP.AND R1, R0, R0;", 1),
    ],
)
def test_triton_packs_two_elements_only_where_it_is_no_matter_which(reference, text, pack):
    snippet = triton_snippet(Task(reference, [F16x2()], [F16x2()]), Language().parse(text), "")
    assert f"pack={pack}" in snippet and ("tl.uint32" in snippet) == (pack == 1)


TRITON_KERNEL = """
@triton.jit
def kernel(x, y, z, N: tl.constexpr):
    at = tl.arange(0, N)
    first, second = task_fast(tl.load(x + at))
    tl.store(y + at, first)
    tl.store(z + at, second)
"""


@pytest.mark.parametrize(
    ("type_", "dtype", "text", "reference"),
    [
        (F32(), "float32", "FMAX R1, R0, RZ; FADD R2, R0, R0;", lambda x: (x.clamp(0), x + x)),
        (F16x2(), "float16", "HMAX2 R1, R0, RZ; HADD2 R2, R0, R0;", lambda x: (x.clamp(0), x + x)),
        (BF16x2(), "bfloat16", "MOV R1, R0; HFMA2.BF16 R2, R0, 1, R0;", lambda x: (x, x + x)),
        (
            S32(),
            "int32",
            "ISETP.LT P0, R0, 3; SEL R1, 3, R0, P0; INEG R2, R0;",
            lambda x: (x.clamp(3), -x),
        ),
    ],
)
def test_the_triton_snippet_runs(gpu, tmp_path, type_, dtype, text, reference):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("triton")
    snippet = triton_snippet(
        Task(reference, [type_], [type_] * 2), Language().parse(text), "tested"
    )
    (path := tmp_path / f"snippet_{dtype}.py").write_text(snippet + TRITON_KERNEL)
    x = (20 * torch.randn(1024, device="cuda")).to(getattr(torch, dtype))
    y, z = torch.full_like(x, 99), torch.full_like(x, 99)
    run_file(path).kernel[(1,)](x, y, z, 1024)
    torch.testing.assert_close((y, z), reference(x), rtol=0, atol=0)


def test_a_prompt_has_the_task_and_only_its_opcodes():
    prompt = find_task("exp2-without-sfu").describe()
    assert "2 ** x" in prompt and "-8 to 8" in prompt and "0.0002" in prompt
    assert "FFMA d, a, b, c [1]" in prompt and "MUFU" not in prompt
    assert "x ^ 5" in Task(lambda x: x ^ 5, [U32()], [U32()]).describe()
    assert "x & (x - 1)" not in find_task("clear-lowest-one").describe()
