import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ptxgym.ptx_kernels import conv2d, register_algorithm
from ptxgym.ptx_kernels.conv import (
    ALGORITHMS,
    Convolution,
    Geometry,
    add_convolution,
    guess,
    tensor,
)
from ptxgym.ptx_kernels.conv.algorithms import FAST_PATH, Choice
from ptxgym.ptx_kernels.launching import Launches
from ptxgym.ptx_kernels.maps import Ending, Maps
from support.cards import AssemblingCard
from support.kernels import needs_toolkit, poisoned

NAMES = list(ALGORITHMS)
GENERAL = NAMES[:4]
TOLERANCES = {"fp64": 1e-13, "fp32": 1e-5, "split": 2e-6, "tf32": 2e-3, "fp16": 2e-3}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def arrays(x_shape, weight_shape, dtype, **options):
    rng = np.random.default_rng([*x_shape, *weight_shape])
    x, weight, bias = (
        rng.standard_normal(s).astype(dtype) for s in (x_shape, weight_shape, weight_shape[0])
    )
    exact = functional.conv2d(*(torch.tensor(a).double() for a in (x, weight, bias)), **options)
    residual = rng.standard_normal(exact.shape).astype(dtype)
    return x, weight, bias, residual, exact.numpy() + residual


def check(device, algorithm, precision, x_shape, weight_shape, workspace=1 << 31, **options):
    dtype = {"fp64": "f8", "fp16": "f2"}.get(precision, "f4")
    x, weight, bias, residual, exact = arrays(x_shape, weight_shape, dtype, **options)
    options |= {"residual": residual, "relu": True, "precision": precision, "workspace": workspace}
    out = conv2d(
        x, weight, bias, algorithm=algorithm, out=poisoned(device, exact.shape, dtype), **options
    )
    scale = max(abs(exact).max(), 1)  # A lone result can cancel, and its terms are about 1.
    np.testing.assert_allclose(out.numpy(), exact.clip(0), 0, TOLERANCES[precision] * scale)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def problems(draw, algorithm, scale):
    general = algorithm in GENERAL
    sides = {"winograd": [3], "winograd nonfused": [3, 5]}.get(algorithm)
    taps = (draw(st.sampled_from(sides)),) * 2 if sides else draw(pairs(1, 6))
    stride, dilation = (draw(pairs(1, 3 if general else 1)) for _ in range(2))
    padding, groups = draw(pairs(0, 3)), draw(st.integers(1, 3 if general else 1))
    # Odd counts keep to the kernels for unaligned rows, which spares the CPU device compilations.
    channels, filters = (x * (2 if scale == 1 else scale) + 1 for x in draw(pairs(0, 6)))
    least = [
        max(1, d * (t - 1) + 1 - 2 * p) for d, t, p in zip(dilation, taps, padding, strict=True)
    ]
    x = draw(st.integers(1, 3)), groups * channels, *np.add(least, draw(pairs(0, 34))).tolist()
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return x, (groups * filters, channels, *taps), options


@pytest.mark.parametrize(
    ("algorithm", "precision"),
    [(name, "fp32") for name in NAMES]
    + [pytest.param(name, "fp64", marks=pytest.mark.long) for name in NAMES]
    + [(FAST_PATH, precision) for precision in ("split", "tf32", "fp16")],
)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.data())
def test_each_algorithm_matches_pytorch(device, algorithm, precision, data):
    x, weight, options = data.draw(problems(algorithm, 11 if device.is_gpu else 1))
    check(device, algorithm, precision, x, weight, **options)


@pytest.mark.parametrize("algorithm", NAMES)
def test_many_filters_and_a_batch_in_parts(device, algorithm):
    geometry = Geometry.of((1, 9, 6, 7), (37, 9, 3, 3), padding=1)
    workspace = 8 * ALGORITHMS[algorithm].workspace(geometry)
    check(device, algorithm, "fp32", (5, 9, 6, 7), (37, 9, 3, 3), workspace, padding=1)


@pytest.mark.parametrize("algorithm", NAMES)
def test_a_batch_of_65536_on_a_gpu(gpu, algorithm):
    check(gpu, algorithm, "fp32", (65536, 2, 4, 3), (4, 2, 3, 3), padding=1)


def check_tensor_variant(device, variant, precision, channels_last, shapes):
    x, weight, bias, residual, exact = arrays(*shapes, "f4", padding=1)

    def maps(array):
        return Maps(
            device.to_device(array.transpose(0, 2, 3, 1) if channels_last else array), channels_last
        )

    out, launches = maps(np.full_like(residual, np.nan)), Launches()
    ending = Ending(None, device.to_device(bias), maps(residual))
    geometry = Geometry.of(*shapes, padding=1)
    conv = Convolution(geometry, maps(x), maps(weight), out, precision, ending)
    add_convolution(launches, conv, Choice(FAST_PATH, variant))
    for _ in range(2):  # The counters must be left at zero.
        out.array.write(np.nan)
        launches()
        tolerance = TOLERANCES[precision] * abs(exact).max()
        np.testing.assert_allclose(out.array.numpy(), maps(exact).array.numpy(), 0, tolerance)


def test_blocks_that_share_a_window(device):
    check_tensor_variant(device, "mma-32x32/3", "split", True, [(1, 20, 7, 5), (34, 20, 3, 3)])


def test_wgmma_convolves(device):
    if device.arch != 90:
        pytest.skip("needs Hopper")
    check_tensor_variant(device, "wgmma-64x64/2", "fp16", True, [(1, 20, 7, 5), (34, 20, 3, 3)])


@pytest.mark.parametrize(
    ("tile", "precision"),
    [(x, y) for x in tensor._TILES for y in ["fp16", "split", "tf32"][: 1 if "wg" in x else 3]],
)
def test_every_tensor_tile_on_a_gpu(gpu, tile, precision):
    if "wgmma" in tile and gpu.arch != 90:
        pytest.skip("needs Hopper")
    for slices, filters in ((1, 131), (5, 130)):
        for last in (False, True):
            shapes = (3, 70, 15, 13), (filters, 70, 3, 3)
            check_tensor_variant(gpu, f"{tile}/{slices}", precision, last, shapes)


@pytest.mark.parametrize("algorithm", [*GENERAL, "fft", "fft_tiling"])
def test_same_padding_and_views(device, algorithm):
    check(device, algorithm, "fp32", (1, 1, 9, 7), (1, 1, 2, 4), padding="same")
    weight = np.arange(16, dtype="f4").reshape(1, 1, 4, 4)[..., ::2, ::2]
    for stored in (weight, np.asfortranarray(weight)):
        found = conv2d(np.ones((1, 2, 2), "f4"), stored, algorithm=algorithm, device=device)
        np.testing.assert_allclose(found, [[[20]]], 1e-6)
    if algorithm in GENERAL:
        check(
            device, algorithm, "fp32", (1, 1, 28, 31), (1, 1, 3, 5), padding="same", dilation=(2, 3)
        )
        x, ones = np.float32([0, 0, 0, 1]).reshape(1, 4, 1, 1), np.ones((16, 2, 1, 1), "f4")
        found = conv2d(x, ones, groups=2, algorithm=algorithm, device=device)
        assert found.ravel().tolist() == [0] * 8 + [1] * 8


def test_guess_times_a_users_algorithm_too_and_remembers_the_winner(device, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "mine", None)
    calls, timed = [], []
    register_algorithm(
        "Mine",
        lambda x, w, out, _: calls.append(conv2d(x, w, algorithm="direct", out=out)),
        guessed=True,
    )

    def seconds(_conv, choice, *_):
        timed.append(choice.name)
        return 1 if choice.name == "mine" else 2

    monkeypatch.setattr(guess, "seconds_of", seconds)
    for _ in range(2):
        check(device, "guess", "fp32", (1, 3, 6, 5), (3, 3, 5, 5))
        guess._known.clear()  # The second answer comes from the disk.
    assert timed == [name for name in [*NAMES, "mine"] if name != "winograd"] and len(calls) == 2


def test_guess_and_an_empty_batch(device):
    check(device, "guess", "fp32", (2, 3, 9, 9), (5, 3, 3, 3), padding=1)
    assert conv2d(np.ones((0, 3, 9, 9)), np.ones((5, 3, 3, 3)), device=device).shape == (0, 5, 7, 7)


@needs_toolkit
@pytest.mark.parametrize("arch", [75, 86])
def test_other_cards_assemble_their_kernels(arch):
    card = AssemblingCard(arch)
    x, weight = card.empty((1, 64, 28, 28)), card.empty((64, 64, 3, 3))
    for algorithm in NAMES * (arch == 75):
        conv2d(x, weight, algorithm=algorithm)
    conv2d(x, weight, algorithm=FAST_PATH, precision="fp16")
    assert card.launched[-1] == ("conv_implicit" if arch == 75 else "conv_tensor")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"algorithm": "winograd", "stride": 2},
            "stride 2; these can: direct, gemm, implicit gemm, ",
        ),
        ({"algorithm": "winograd", "weight": (2, 4, 5, 5)}, "5x5; these can: .*winograd nonfused"),
        ({"algorithm": "fft", "dilation": (1, 2)}, r"dilation \(1, 2\)"),
        ({"algorithm": "fft tiling", "groups": 2, "weight": (2, 2, 3, 3)}, "groups 2"),
        ({"algorithm": "direct", "precision": "fp16"}, "fp16; these can: gemm, implicit gemm$"),
        ({"algorithm": "gemm", "workspace": 100}, "workspace of .* these can: direct"),
        ({"algorithm": "fast"}, "unknown algorithm 'fast'"),
        ({"precision": "int4"}, "unknown precision"),
        ({"weight": (2, 3, 3, 3)}, "x has 4 channels"),
        ({"weight": (2, 4, 9, 3)}, "does not fit"),
        ({"weight": (2, 4)}, "must be"),
        ({"groups": 4}, "groups must divide"),
        ({"stride": 0}, "stride must be"),
        ({"padding": (1, 2, 3)}, "padding must be"),
        ({"padding": "same", "stride": 2}, "at stride 1"),
        ({"padding": 30000}, "more than the limit"),
        ({"bias": np.ones(3), "algorithm": "direct"}, "3 values for 2 channels"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_cause(cpu, options, cause):
    options = {"weight": (2, 4, 3, 3), **options}
    with pytest.raises(ValueError, match=cause):
        conv2d(np.ones((1, 4, 8, 8)), np.ones(options.pop("weight")), device=cpu, **options)
