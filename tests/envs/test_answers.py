"""What a language model's reply may hold, and what it is told when it is not right."""

import re

import pytest

from ptxgym.envs import KERNELS
from ptxgym.envs.answers.expressions import evaluated
from ptxgym.envs.answers.reply import code_of
from support.answers import CENTRE, DOUBLE, HALF_MATMUL, doubling
from support.kernels import HEADER
from support.mutation import mutated

TWO_LAUNCHES = """
// scratch: float means[m]
// launch: measure<32><<<m, 32, 32 * sizeof(float)>>>(x, means, n)
// launch: shift<<<dim3((n+15) / 16, 1, (m+3) / 4), dim3(16, 1, 4), 0>>>(x, means, y, m, n, -1.f)
template <int LANES> __global__ void measure(const float* x, float* means, int n) {
    extern __shared__ float parts[];
    float sum = 0;
    for (int j = threadIdx.x; j < n; j += LANES) sum += x[blockIdx.x * n + j];
    parts[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x) return;
    for (int k = 1; k < LANES; k++) sum += parts[k];
    means[blockIdx.x] = sum / n;
}
extern "C" __global__
void shift(const float* x, const float* means, float* y, long m, size_t n, float sign) {
    int i = blockIdx.z * 4 + threadIdx.z, j = blockIdx.x * 16 + threadIdx.x;
    if (i < m && j < n) y[i * n + j] = x[i * n + j] + sign * means[i];
}
"""
# Thread 0 first reads what the second warp, which has not run yet, is to write.
TWO_WARPS = TWO_LAUNCHES.replace("32", "64").replace("parts[k]", "parts[LANES - k]")
PTX = f"""// launch: twice<<<(n + 63) / 64, 64>>>(x, y, n)
{HEADER}.visible .entry twice(.param .u64 x, .param .u64 y, .param .u32 n) {{
    .reg .b32 %i, %t, %n; .reg .f32 %v; .reg .b64 %x, %y; .reg .pred %p;
    ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; ld.param.u32 %n, [n];
    mov.u32 %i, %ctaid.x; mov.u32 %t, %tid.x; mad.lo.u32 %i, %i, 64, %t; setp.lt.u32 %p, %i, %n;
    mad.wide.u32 %x, %i, 4, %x; mad.wide.u32 %y, %i, 4, %y;
    @%p ld.global.f32 %v, [%x]; add.f32 %v, %v, %v; @%p st.global.f32 [%y], %v;
}}"""
OURS = "FOR.GRID I0, n { LDG R0, x[I0]; FADD R0, R0, R0; STG y[I0], R0; }"
HEADERS = {
    "math": "y[i] = fmaxf(x[i], -INFINITY) * (float)(M_PI / M_PI_2) + (FLT_MAX < 0 ? NAN : 0);",
    "cuda_fp16": "y[i] = x[i] * __half2float(__hadd(__int2half_rn(n > 0), __float2half(1)));",
    "cuda_bf16": "y[i] = x[i] * "
    " __bfloat162float(__hadd(__int2bfloat16_rn(n > 0), __float2bfloat16(1)));",
    "cuda_pipeline": "__shared__ float s[128]; __pipeline_memcpy_async(s + threadIdx.x, x + i, 4);"
    " __pipeline_commit(); __pipeline_wait_prior(0); y[i] = 2 * s[threadIdx.x];",
    "cooperative_groups": "y[cooperative_groups::this_grid().thread_rank()] = 2 * x[i];",
}
WMMA = """#include <cuda_fp16.h>
#include <mma.h>
using namespace nvcuda::wmma;
// launch: multiply<<<1, 32>>>(a, b, c)
__global__ void multiply(const float* a, const float* b, float* c) {
    __shared__ __align__(32) half left[256], right[256];
    for (int i = threadIdx.x; i < 256; i += 32) left[i] = a[i], right[i] = b[i];
    __syncwarp();
    fragment<matrix_a, 16, 16, 16, half, row_major> x;
    fragment<matrix_b, 16, 16, 16, half, row_major> y;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(sum, 0);
    load_matrix_sync(x, left, 16);
    load_matrix_sync(y, right, 16);
    mma_sync(sum, x, y, sum);
    store_matrix_sync(c, sum, 16, mem_row_major);
}"""
WARP_SUMS = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;
// launch: sums<<<m, 32>>>(A, y, k)
__global__ void sums(const float* A, float* y, int k) {
    auto warp = cg::tiled_partition<32>(cg::this_thread_block());
    float sum = 0;
    for (int j = warp.thread_rank(); j < k; j += warp.size()) sum += A[blockIdx.x * k + j];
    sum = cg::reduce(warp, sum, cg::plus<float>());
    if (warp.thread_rank() == 0) y[blockIdx.x] = sum;
}"""


@pytest.mark.parametrize(
    ("task", "reply"),
    [
        pytest.param(CENTRE, TWO_LAUNCHES, id="two launches"),
        pytest.param(DOUBLE, f"```ptx\n{PTX}\n```", id="PTX"),
        pytest.param(DOUBLE, f"```\n{OURS}\n```", id="our language"),
        pytest.param(HALF_MATMUL, WMMA, id="mma"),
        pytest.param(KERNELS["row-sum"], WARP_SUMS, id="reduce", marks=pytest.mark.long),
        *(
            pytest.param(DOUBLE, doubling(body, f"#include <{name}.h>\n"), id=name)
            for name, body in HEADERS.items()
        ),
    ],
)
def test_a_right_answer_is_right(judge, task, reply):
    verdict = judge(task, reply)
    assert (verdict.status, verdict.reason) == ("right", "")
    assert verdict.reward > 1 and verdict.speed.is_estimate != judge.device.is_gpu


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("```python\nfirst\n```\nOr rather:\n```cpp\nlast\n```\nDone.", "last"),
        ("text\r\n  ~~~\r\na\r\n```\r\n~~~", "a\n```"),
        ("It breaks off:\n```cuda\nhalf", "half"),
        ("```\nkept\n```\n```\n", "kept"),
        ("no fence", "no fence"),
    ],
)
def test_the_code_is_the_last_fenced_block(reply, code):
    assert code_of(reply) == code


def test_comments_compute_as_c_does():
    text = "(n + 31) / 32, -7 / 2, -7 % 2, 1u << 4, max(n, 9) * sizeof(double), dim3(n, 2), x"
    assert evaluated(text, {"n": 33, "x": "x"}) == [2, -3, -1, 16, 264, (33, 2), "x"]
    assert evaluated("1.0f / n, (float)n / 8", {"n": 4}) == [0.25, 0.5]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("", "there is no kernel"),
        ("I am sorry, I cannot.", "there is no kernel"),
        (doubling("y[i] = 2 * z[i];"), r'^line 5: identifier "z" is undefined, in `y\[i\] = 2'),
        (doubling().replace("// launch", "// run"), "no comment says how to launch it"),
        (doubling().replace(">>>", ""), "line 1: write this comment as `// launch: name<<<"),
        (doubling().replace("twice<", "thrice<"), "thrice"),
        (doubling().replace("(x, y, n)", "(x, y)"), "twice takes 3 arguments, and is given 2"),
        (doubling().replace("(x, y, n)", "(x, n, y)"), "argument [23] of twice"),
        (doubling(launch="BLOCKS, 128"), "BLOCKS is unknown here: comments can use x, y, n"),
        (doubling(launch="n / 0, 128"), "divides by zero"),
        (doubling(before="// scratch: vector s[n]\n"), "'vector' is not a type"),
        (PTX.replace("add.f32", "addd.f32"), "line 10.*addd"),
        (PTX.replace("// launch", "//"), "the PTX needs a comment"),
        (OURS.replace("x[I0];", "x[I0]"), "line 1.*';'"),
        (OURS.replace("FADD", "FADDD"), "FADDD"),
        (OURS.replace("STG y", "STG {"), "line 1"),
    ],
    ids=lambda x: "" if "\n" in x else x[:20],
)
def test_a_fault_of_format_is_unusable_and_explained(judge, reply, cause):
    verdict = judge(DOUBLE, reply)
    assert (verdict.status, verdict.reward) == ("unusable", 0), verdict.reason
    assert re.search(cause, verdict.reason)


def test_no_feedback_on_mutated_kernels_shows_a_regular_expression(judge):
    judge.verifier.task, reasons = DOUBLE, []
    for text in mutated(OURS.encode(), 300):
        try:
            judge.verifier.read(text.decode(errors="replace"))
        except ValueError as error:
            reasons.append(str(error))
    assert len(reasons) > 200
    assert [x for x in reasons if re.search(r"\(\?[:!=<]|\\[bdsw]|\[0-9\]|A-Z|__ANON", x)] == []


def test_the_first_wrong_element_comes_with_its_inputs(judge):
    verdict = judge(DOUBLE, doubling("y[i] = (i == 7 || i == 9 ? 3 : 2) * x[i];"))
    found = re.search(r"y\[7\] should be (\S+) and is (\S+), with x\[7\] = (\S+)$", verdict.reason)
    expected, got, given = map(float, found.groups())
    assert verdict.status == "wrong"
    assert (expected, got) == pytest.approx((2 * given, 3 * given), rel=1e-5)


def test_a_launch_that_no_gpu_takes_is_wrong_with_the_limit(judge):
    verdict = judge(DOUBLE, doubling(launch="1, n"))
    assert verdict.status == "wrong" and "block (3000,) must lie between 1 and" in verdict.reason


@pytest.mark.parametrize(
    ("task", "reply", "cause"),
    [
        (
            CENTRE,
            TWO_LAUNCHES.replace("__syncthreads();", ""),
            r"shared-memory race.*is `for \(int k = 1.*is `parts\[threadIdx.x\] = sum;`",
        ),
        (
            CENTRE,
            TWO_WARPS.replace("__syncthreads();", ""),
            r"shared-memory race.*LANES - k\];`.*is `parts\[threadIdx.x\] = sum;`",
        ),
        (
            DOUBLE,
            doubling("y[i] = 2 * x[i];\nif (i == 0 && n > 1) y[1] = 2 * x[1] + y[2] * 0;"),
            r"global-memory race at y\[2\].*line 6 is `if \(i == 0.*line 5 is `y\[i\] = 2",
        ),
        (
            DOUBLE,
            doubling("y[i] = fmaxf(y[i], -INFINITY) * 0 + 2 * x[i];"),
            r"read of uninitialised global memory at y\[0\]",
        ),
        (
            CENTRE,
            TWO_LAUNCHES.replace("= sum / n;", "= fmaxf(means[blockIdx.x] * 0, sum / n);"),
            r"read of uninitialised global memory at means\[0\]",
        ),
        (
            DOUBLE,
            doubling("y[i] = 2 * x[i + 1];"),
            r"x\[37\], outside x, which has 37 elements; line 5 is `y\[i\] = 2",
        ),
    ],
    ids=[
        "shared race",
        "early read",
        "global race",
        "unwritten output",
        "unwritten scratch",
        "overrun",
    ],
)
def test_a_fault_names_its_accesses_by_the_answers_lines(judge, task, reply, cause):
    verdict = judge(task, reply)
    assert verdict.status == "wrong" and re.search(cause, verdict.reason), verdict.reason
