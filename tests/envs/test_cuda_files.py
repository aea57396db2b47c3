"""CUDA files as people leave them, the types in them, and all that a function reads and writes."""

import numpy as np
import pytest

from ptxgym.envs import BF16, F16, F32, S32, U32, F16x2, TaskError, Verifier, find_task
from ptxgym.envs.checking.candidates import check_function
from ptxgym.envs.exports import cuda_header
from ptxgym.envs.lifting.lift import lift_task
from ptxgym.runtime.toolchain import compile_cuda
from support.kernels import needs_toolkit

pytestmark = needs_toolkit

UNTIDY = """
#pragma once
#include <Framework/tensor.h>
#include "../config.h"
#define HELPER __device__ __forceinline__
using namespace framework;
constexpr int twice(int x) { return 2 * x; }
struct Timer { void start() { framework::tick(); } int count; };
void launch(framework::Tensor t) { kernel<<<1, t.size()>>>(t.data<float>()); }
__global__ void __launch_bounds__(128) kernel(float* p) { p[threadIdx.x] = UNKNOWN; }
HELPER int scale(framework::Half h) { return h.bits; }
HELPER int scale(int x) { return twice(x) * SCALE; }
HELPER int broken(float x) { return MISSING; }
HELPER int broken(int x) { return x; }
namespace outer { namespace inner {
HELPER uint32_t spread(uint32_t x, Timer t) { return scale((int)x) + t.count; }
HELPER int pick(int x) { return x + 1; }
HELPER int pick(const short& x, int y = 2) { return x - y; }
template <int N> HELPER int shifted(int x) { return x << N; }
} }
struct Codec {
    static HELPER int decode(int x) { return ~x; }
    HELPER int method(int x) { return x; }
};
HELPER int calls_broken(int x) { return broken(1.0f * x); }
"""
TYPED = """
struct Rng { uint64_t state; bool odd; };
class Point { public: __device__ Point(float a, float b) : x(a), y(b) {} float x, y; };
__constant__ signed char steps[4] = {1, -2, 3, -4};
__device__ int64_t next(Rng& rng, int64_t by) {
    rng.state = rng.state * 6364136223846793005ULL + rng.odd;
    return by + steps[rng.state >> 62];
}
__device__ Point halves(half a, const __nv_bfloat16& b, const half (&rest)[2], __nv_fp8_e4m3* q) {
    *q = __nv_fp8_e4m3(float(*q) * 2);
    return Point(float(a) + float(b), float(rest[0]) - float(rest[1]));
}
"""
EFFECTS = """
#include <cstdio>
__constant__ unsigned key;
__device__ unsigned calls;
__device__ __noinline__ int lane() { return threadIdx.x; }
__device__ int flags(int x, int* err) { if (x == 1000) *err = 1; return x + 1; }
__device__ int flags_plainly(int x, int* err) { return x + 1; }
__device__ int flags_more(int x, int* err) { if (x == 1000) err[0] = err[1] = 1; return x + 1; }
__device__ void far(unsigned x, unsigned& y) { (&y)[100] = x; *(uint2*)&y = make_uint2(x, 7); }
__device__ unsigned keyed(unsigned x) { return (x + 1) ^ key; }
__device__ unsigned counted(unsigned x) { if (x == 77777) calls = 1; return x; }
__device__ void indexed(unsigned x, unsigned* out) { out[x] = 1; }
__device__ int optional(int x, int* out) { if (out) *out = x; return x; }
__device__ int printed(int x) { if (x == 77777) printf("rare"); return x; }
__device__ int by_lane(int x) { return x + lane(); }
__device__ float ramp(float x) { return x > 0 ? x : 0; }
__device__ float ramp_by_max(float x) { return fmaxf(x, 0.0f) + 0.0f; }
__device__ float ramp_by_sign(float x) { return __float_as_int(x) > 0 ? x : 0; }
__device__ float ramp_spiked(float x) { return x * 3 == 1234.5f ? 1 : ramp(x); }
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "config.h").write_text("#define SCALE 3\n")
    for name, text in {"src/untidy.hpp": UNTIDY, "typed.h": TYPED, "effects.cu": EFFECTS}.items():
        (tmp_path / name).write_text(text)


def values(task, *words):
    return [x.tolist()[0] for x in task.expected(np.array(words).astype(np.uint32)[:, None])]


@pytest.mark.parametrize(
    ("name", "inputs", "output"),
    [
        ("spread", [5, 100], 130),
        ("inner::pick(const short&, int)", [-5, 2], -7),
        pytest.param("shifted<3>", [5], 40, marks=pytest.mark.long),
        pytest.param("decode", [5], -6, marks=pytest.mark.long),
    ],
)
def test_a_function_is_taken_out_of_a_file_that_does_not_build(name, inputs, output):
    task = find_task(f"src/untidy.hpp:{name}", device="cpu")
    assert values(task, *inputs) == [output]
    assert "Framework/tensor.h" in task.origin.notes[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pick", r"'outer::inner::pick\(int\)', 'outer::inner::pick\(const short&, int\)'. Pick"),
        ("shifted", "is a template"),
        ("method", "is a method"),
        ("launch", "not a __device__ function"),
        ("spraed", r"did you mean spread\?"),
        # The overload that does build must not take the place of the one that is called.
        ("calls_broken", r"untidy.hpp\(\d+\): error.*Framework/tensor.h"),
    ],
)
def test_a_name_that_picks_no_usable_function_is_refused(name, cause):
    with pytest.raises(TaskError, match=cause):
        find_task(f"src/untidy.hpp:{name}", device="cpu")


def exported_and_checked(task, device):
    """Lifts it, writes it as a header, and checks that as a user would."""
    with open("best.cuh", "w") as file:
        file.write(cuda_header(task, lift_task(task).program, ""))
    with Verifier(task, device, proof_seconds=1) as verifier:
        return check_function(verifier, "best.cuh")[0]


@pytest.mark.long
def test_wide_integers_structures_and_tables(device):
    task = find_task("typed.h:next", ranges=[(0, 2**64 - 1), (0, 1), (-(2**40), 5)], device=device)
    assert task.inputs == [U32(), U32(), U32(0, 1), U32(), S32(-256, 0)]
    state = (3 * 6364136223846793005 + 1) % 2**64
    by = -7 + (1, -2, 3, -4)[state >> 62]
    assert values(task, 3, 0, 1, -7, -1) == [by % 2**32, -1, state % 2**32, state >> 32]
    assert task.admits(np.array([[0, 0, 0, 5, 0], [0, 0, 0, 6, 0]], np.uint32).T).tolist() == [1, 0]
    assert "initial values of steps" in task.origin.notes[0]
    assert exported_and_checked(task, device).right


@pytest.mark.long
def test_single_halves_arrays_and_eight_bit_floats(device):
    task = find_task("typed.h:halves", device=device)
    assert task.inputs == [F16(), BF16(), F16x2(), U32(0, 255)]
    assert task.outputs == [F32(), F32(), U32(0, 255)]
    assert values(task, 0x3C00, 0x4000, 0x3C004400, 0x38) == [3, 3, 0x40]
    assert exported_and_checked(task, device).right


@pytest.mark.long
def test_a_rare_store_is_an_output_and_stays_rare(device):
    task = find_task("effects.cu:flags", device=device)
    assert [values(task, x, 9) for x in (999, 1000)] == [[1000, 9], [1001, 1]]
    with Verifier(task, device) as verifier:
        assert (
            check_function(verifier, "effects.cu:flags_plainly")[0].counterexample.words[0] == 1000
        )
        assert (
            "can write byte 4 of parameter 2"
            in check_function(verifier, "effects.cu:flags_more")[0].reason
        )
    header = cuda_header(task, lift_task(task).program, "")
    kernel = 'extern "C" __global__ void k(int* x, int* err) { x[0] = flags_fast(x[0], err); }'
    err = np.array([9], np.int32)
    err.setflags(write=False)  # The CPU device faults on a store, also of the same value.
    ptx = compile_cuda(header + kernel, 75)
    assert ".u8" not in ptx
    if not device.is_gpu:
        device.load(ptx).kernel("k")(np.array([5], np.int32), err, grid=1, block=1)


def test_stores_beyond_the_declared_type_are_outputs():
    assert values(find_task("effects.cu:far", device="cpu"), 5) == [5, 7, 5]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("keyed", "variable key, which has no initial value"),
        pytest.param("counted", "writes to calls", marks=pytest.mark.long),
        ("indexed", "parameter 2 by an index"),
        pytest.param("optional", "address in parameter 2", marks=pytest.mark.long),
        ("printed", "calls printf"),
        pytest.param("by_lane", "thread's index", marks=pytest.mark.long),
    ],
)
def test_any_other_effect_is_refused_by_name(name, cause):
    with pytest.raises(TaskError, match=cause):
        find_task(f"effects.cu:{name}", device="cpu")


@pytest.mark.long
def test_a_users_own_version_is_proved_or_refuted(device):
    pytest.importorskip("z3")
    with Verifier(
        find_task("effects.cu:ramp", device=device), device, proof_seconds=60
    ) as verifier:
        right, by_sign, spiked = (
            check_function(verifier, f"effects.cu:ramp_{x}")[0]
            for x in ("by_max", "by_sign", "spiked")
        )
    assert right.evidence.level == "proved"
    assert by_sign.counterexample.inputs[0].startswith("nan")
    assert np.uint32(spiked.counterexample.words[0]).view(np.float32) * 3 == 1234.5


@pytest.mark.long
def test_the_device_tries_every_input_where_z3_cannot_help(device):
    task = find_task("effects.cu:ramp", ranges=[(100, 1000)], atol=1e-3, device=device)
    with Verifier(task, device, proof_seconds=60) as verifier:
        assert check_function(verifier, "effects.cu:ramp_spiked")[0].counterexample.got.startswith(
            "1.0"
        )
        evidence = verifier.check("FADD R1, R0, 0.0001220703125;").evidence
    count = np.diff(np.float32([100, 1000]).view(np.int32))[0] + 1
    assert (evidence.level, evidence.inputs) == ("exhaustive", count)
    assert evidence.max_error == 2**-13 + 2**-15  # only for the last floats below 512
