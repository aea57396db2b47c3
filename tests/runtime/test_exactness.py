"""Replays the answers recorded from an H100."""

import re

import numpy as np
import pytest

from ptxgym.envs import F32, BF16x2, F16x2
from support import corpus
from support.conformance import ANSWERS, batches, digest, is_approximate, recorded, run_forms, slots
from support.forms import candidate_forms
from support.kernels import needs_toolkit, run
from support.operands import FLOAT_FORMATS, operand

RECORDED = recorded()
EXACT = batches([form for form in RECORDED if not is_approximate(form)])
APPROXIMATE = [form for form in RECORDED if is_approximate(form)]
FUNCTIONS = {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
FUNCTIONS |= {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "div": np.divide,
}
# The ISA's bounds, as powers of two: relative, and absolute.
BOUNDS = {
    "f32": {"ex2": (-22, None), "lg2": (-22, -22), "sin": (None, -20.5), "cos": (None, -20.5)}
    | {"tanh": (-11, None), "rcp": (-23, None), "sqrt": (-23, None), "rsqrt": (-22.9, None)}
    | {"div": (-22, None)},
    "f16": {"ex2": (-9.9, None), "tanh": (None, -10.987)},
    "bf16": {"ex2": (-7, None), "tanh": (None, -8)},
    "f64": {"rcp": (-19, None), "rsqrt": (-19, None)},
}


def needs_hopper(device):
    if device.arch < 90:
        pytest.skip("the forms are those of sm_90")


def test_the_fixture_holds_forms_of_today():
    assert set(RECORDED) <= set(candidate_forms())
    assert len(RECORDED) > 1800


@pytest.mark.parametrize("forms", EXACT, ids=[forms[0].split()[0] for forms in EXACT])
def test_exact_forms_match_bit_for_bit(device, forms):
    needs_hopper(device)
    for form, results in zip(forms, run_forms(device, forms), strict=True):
        expected, first = RECORDED[form]
        np.testing.assert_array_equal(results[:, : first.shape[1]], first, form)
        assert digest(results) == expected, form


def as_values(bits, type_):
    if type_ == "f64":
        return bits.view(np.float64)
    decoder = {"f32": F32(), "f16": F16x2(), "bf16": BF16x2()}[type_.removesuffix("x2")]
    return decoder.values(bits.astype(np.uint32)) if "x2" in type_ else decoder.decode(bits)


@pytest.mark.parametrize("form", APPROXIMATE, ids=lambda form: form.split()[0])
def test_approximate_forms_stay_within_the_isa_bounds(cpu, form):
    (type_,), name = slots(form, "="), form.split(".")[0]
    bits, mantissa = FLOAT_FORMATS[type_.removesuffix("x2")]
    least_normal = 2.0 ** (2 - 2 ** (bits - mantissa - 2))
    relative, absolute = (2.0**x if x else 0 for x in BOUNDS[type_.removesuffix("x2")][name])
    ours = as_values(run_forms(cpu, [form])[0][0], type_)
    theirs = as_values(RECORDED[form][1][0], type_)
    inputs = [as_values(operand(type_, i), type_) for i in range(len(slots(form, "$")))]
    with np.errstate(all="ignore"):
        true = FUNCTIONS[name](*inputs)
        largest = 2 * np.pi if name in ("sin", "cos") else 1 / least_normal
        bounded = np.logical_and.reduce(
            [(abs(x) >= least_normal) & (abs(x) <= largest) for x in inputs]
        )
        bounded &= (abs(true) < 1 / least_normal) & (abs(true) > 2 * least_normal)
        bound = relative * abs(true) + absolute
        assert bounded.sum() > 200
        assert (abs(ours - true) <= bound)[bounded].all()
        # Elsewhere, zeros, subnormals, infinities and NaN must go as they do on the GPU.
        ours, count = ours[: len(theirs)], len(theirs)
        slack = 2 * (relative * abs(ours) + absolute) + 4 * least_normal * 2.0**-mantissa
        agree = (
            (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | (abs(ours - theirs) <= slack)
        )
        if name in ("sin", "cos"):  # The ISA promises nothing for large angles.
            agree |= np.isfinite(inputs[0][:count]) & (abs(inputs[0][:count]) > largest)
    assert agree.all(), [x[:count][~agree][:5] for x in (*inputs, ours, theirs)]


@pytest.mark.parametrize(
    ("instruction", "answer"),
    [
        ("shl.b32 D, 1, 32", 0),
        ("shf.l.clamp.b32 D, 0x12345678, 0x9abcdef0, 44", 0x12345678),
        ("bfe.u32 D, 0xffffffff, 32, 8", 0),
        ("bfe.s32 D, 0x80, 4, 4", -8),
        ("mad.hi.u32 D, 1, 1, 5", 5),
        ("prmt.b32 D, 0x0100fe80, 0, 0x0a08", 0x800080FF),
        ("cvt.rz.f32.s32 D, 2147483647", 0x4EFFFFFF),
        ("cvt.rni.s32.f32 D, 3e9", 2147483647),
        ("cvt.rni.s32.f32 D, 0f7fc00000", 0),
        ("mul.ftz.f32 D, 0f80400000, 0.5", 0x80000000),
        ("mul.f32 D, 0f80400000, 0.5", 0x80200000),
        ("mov.b32 D, 0x7e000000; mov.b32 {A, B}, D; max.f16 A, A, B; cvt.u32.u16 D, A", 0),
        ("mov.b32 D, 0x7e000000; mov.b32 {A, B}, D; max.NaN.f16 A, A, B; cvt.u32.u16 D, A", 0x7FFF),
        ("fma.rn.f32 D, 0f3f800800, 0f3f800800, 0f21800000", 0x3F801001),
    ],
)
def test_known_traps(device, instruction, answer):
    body = f".reg .b32 D; .reg .b16 A, B; {instruction}; st.global.b32 [%mine], D;"
    assert run(device, body, block=1) == [answer % 2**32]


def test_a_rounding_mode_does_not_leak_into_the_host(cpu):
    run(cpu, "cvt.rn.f32.u32 %r2, %t; div.rm.f32 %r2, %r2, 3.0; st.global.b32 [%mine], %r2;")
    assert (np.float32(1) / np.float32(3)).view(np.uint32) == 0x3EAAAAAB


@pytest.fixture(scope="module")
def compiled_corpus(device):
    return corpus.load(device)


@needs_toolkit
@pytest.mark.parametrize("name", corpus.KERNELS)
def test_what_nvcc_emits_gives_the_gpus_answer(compiled_corpus, name):
    assert (
        corpus.answer(compiled_corpus, name) == ANSWERS.read_json(corpus.FIXTURE)["digests"][name]
    )


@needs_toolkit
@pytest.mark.parametrize("options", [(), ("--use_fast_math",), ("-G",)], ids=str)
def test_cudas_maths_library_and_printf(cpu, capsys, options):
    source = """
        #include <cstdio>
        extern "C" __global__ void k(const double* x, double* y) {
            double v = x[threadIdx.x]; float f = v; y += 4 * threadIdx.x;
            y[0] = exp(v) + log(fabs(v)); y[1] = sin(v * 1e9) * pow(fabs(v), 1.5);
            y[2] = expf(f) * tanhf(f); y[3] = cosf(f) / hypotf(f, 2);
            if (threadIdx.x == 5) printf("%s %3d %.2f %llx%%\\n", "at", threadIdx.x, v, 1ull << 40);
        }"""
    x, y = np.linspace(-3, 3, 40), np.zeros((40, 4))
    cpu.load(corpus.compile_cuda(source, 80, *options)).kernel("k")(x, y, grid=1, block=40)
    doubles = [np.exp(x) + np.log(abs(x)), np.sin(x * 1e9) * abs(x) ** 1.5]
    np.testing.assert_allclose(y.T[:2], doubles, rtol=1e-13)
    np.testing.assert_allclose(
        y.T[2:], [np.exp(x) * np.tanh(x), np.cos(x) / np.hypot(x, 2)], rtol=1e-4
    )
    assert re.fullmatch(r"at   5 -2.23 10000000000%\n", capsys.readouterr().out)
