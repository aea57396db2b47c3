"""Products and convolutions, with what is fused into them."""

import math
import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ptxgym.benchmarks.cases.fusion import CASES, int4_gemv, unpacked
from ptxgym.compiler import Rule, Target, Tiling
from ptxgym.nn_ptx.backend import accuracy, programs
from ptxgym.nn_ptx.backend.explaining import recording
from support import layers, round_sizes, tma_layers
from support.agents import Using
from support.h100 import kernels_of, program_of


def products_in(kernels):
    return [x for x in kernels if x.multiplications]


@pytest.mark.parametrize(
    "seed", [0, 1, 272, *(pytest.param(x, marks=pytest.mark.long) for x in (2, 3, 4))]
)
def test_random_layers_under_random_tilings(place, seed):
    assert layers.check(seed, place)


@pytest.mark.long
@pytest.mark.parametrize("seed", [*range(5, 120), 230])
def test_more_random_layers(place, seed):
    assert layers.check(seed, place)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(x, marks=pytest.mark.long) for x in range(5, 300))]
)
def test_random_layers_and_gradients_in_the_tma_loop(place, hopper, seed):
    tma_layers.check(seed, place)


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(x, marks=pytest.mark.long) for x in range(2, 100))]
)
def test_reductions_of_a_convolution_whose_lines_or_samples_fill_whole_tiles(place, hopper, seed):
    tma_layers.check(seed, place, tma_layers.reductions_case)


@pytest.mark.long
@pytest.mark.parametrize("rows", [72, 200])
def test_rows_that_would_leave_a_tile_half_empty_become_its_columns(agrees, hopper, rows):
    x, gate, up = (torch.randn(lines, 64).bfloat16() for lines in (rows, 3200, 3200))
    agrees(lambda x, a, b: (x @ a.T).relu() * (x @ b.T), x, gate, up, agent=tma_layers.OnTma(rows))
    (kernel,) = kernels_of(functional.linear, [x.repeat(1, 16), gate.repeat(5, 16)])
    assert f" x {rows + -rows % 16}" in kernel.schedule or f" x {rows}" in kernel.schedule


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60))
def test_views_and_reductions_of_a_matmul_that_whole_tiles_fill(place, hopper, seed):
    round_sizes.check(seed, place)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_strided_convolution_and_its_gradients_each_take_one_tma_kernel(
    agrees, hopper, channels_last
):
    def with_gradients(x, weight):
        y, pull_back = torch.func.vjp(lambda *x: functional.conv2d(*x, None, 2, 1), x, weight)
        return y, pull_back(y)

    layout = torch.channels_last if channels_last else torch.contiguous_format
    given = (
        torch.randn(x).half().to(memory_format=layout) for x in ((2, 24, 9, 11), (40, 24, 3, 3))
    )
    kernels = agrees(with_gradients, *given, agent=Using("tma", parts=1), reparse=True)
    texts = "".join(kernel.schedule for kernel in kernels)
    assert texts.count("TMA") == 3 and ("map" in texts) != channels_last


@pytest.mark.parametrize(
    ("ending", "launches"),
    [
        (lambda y: functional.layer_norm(y, y.shape[1:]), 1),
        (lambda y: (y, torch.var_mean(y.float(), 0)), 2),
        (lambda y: y.max(1), 1),
    ],
)
def test_reductions_join_the_tma_loop(agrees, hopper, ending, launches):
    x, weight = torch.randn(150, 72).bfloat16(), torch.randn(56, 72).bfloat16()
    agent = Using("tma", width=64, parts=1)
    kernels = agrees(lambda a, b: ending(a @ b.T), x, weight, agent=agent, reparse=True)
    assert len(kernels) == launches and max(kernels[-1].sizes) <= x.nbytes
    assert launches == 1 or kernels[1].bytes_moved < 150 * 56


def test_the_two_matmuls_of_a_gated_layer_share_a_kernel(agrees, hopper):
    def gated(x, gate, up):
        return functional.silu(x @ gate.T) * (x @ up.T)

    given = (torch.randn(rows, 72).half() for rows in (70, 100, 100))
    (kernel,) = agrees(gated, *given, agent=Using("tma", width=128, parts=1), reparse=True)
    assert "side by side" in kernel.schedule


def test_a_convolution_that_cuts_patches_is_a_matmul(agrees):
    def with_gradients(x, weight):
        y, pull_back = torch.func.vjp(lambda *x: functional.conv2d(*x, None, 4), x, weight)
        return y, pull_back(y)

    agrees(with_gradients, torch.randn(3, 3, 17, 22).half(), torch.randn(24, 3, 4, 4).half())


def test_a_sum_over_one_hot_rows_needs_no_loop(agrees):
    def function(labels, x):
        marks = labels[:, None] == torch.arange(50, device=x.device)
        return torch.where(marks, x, 0.5 * x).sum(1)

    x = torch.tensor([[1.0], [math.inf], [3], [-2]])
    (kernel,) = agrees(function, torch.tensor([0, 49, 50, -1]), x)
    assert kernel.schedule.startswith("map")


@pytest.mark.parametrize(
    ("unit", "dtype", "instruction"),
    [
        ("tma", torch.bfloat16, "cp.async.bulk.tensor"),
        ("tma", torch.float32, "tf32.tf32"),
        ("wgmma", torch.float16, "wgmma.mma_async"),
        ("mma", torch.bfloat16, "mma.sync"),
        ("mma", torch.float64, "f64.f64.f64.f64"),
        ("fma", torch.float32, "fma.rn.f32"),
    ],
)
def test_each_unit_with_an_ending(agrees, hopper, unit, dtype, instruction):
    given = [torch.randn(x).to(dtype) for x in ((70, 104), (40, 104), (40,))]
    kernels = agrees(
        lambda *x: functional.linear(*x).relu(), *given, agent=Using(unit, parts=1), reparse=True
    )
    assert instruction in kernels[-1].ptx
    assert "relu" in " ".join(kernels[-1].operations)


@pytest.mark.parametrize(
    ("columns", "alternates", "store"),
    [
        (136, True, "bulk.tensor.2d.global"),
        (68, False, "st.global.v2"),
        pytest.param(67, False, "st.global.u16", marks=pytest.mark.long),
    ],
)
def test_an_ending_with_narrow_arrays_moves_whole_vectors(
    agrees, hopper, columns, alternates, store
):
    def gated(x, weight, gate, bias):
        y = functional.linear(x, weight, bias)
        return y, torch.ops.aten.silu_backward(y, gate)

    shapes = (150, 104), (columns, 104), (150, columns), (columns,)
    given, agent = (
        [torch.randn(x).half() for x in shapes],
        Using("tma", width=64, alternates=alternates),
    )
    (kernel,) = agrees(gated, *given, agent=agent, reparse=True)
    assert store in kernel.ptx


@pytest.mark.parametrize("unit", ["tma", "mma"])
def test_split_is_as_exact_as_float32_and_keeps_what_is_not_finite(place, hopper, unit):
    a, b = torch.randn(64, 128, device=place), torch.randn(128, 64, device=place)
    options = {"strict": True, "agent": Using(unit)}
    ours = torch.compile(lambda a, b: a @ b, backend="ptxgym", options=options)
    exact, in_order = a.double() @ b.double(), sum(map(torch.outer, a.T, b))
    assert (ours(a, b) - exact).norm() <= (in_order - exact).norm()
    a[0, 0], a[1, 1], a[2, 2], b[3, 3] = math.inf, math.nan, 3.4e38, -math.inf
    b[0, :4], b[2] = torch.tensor([1, 0, -2, 1.5]), 0.5
    torch.testing.assert_close(ours(a, b), a @ b, equal_nan=True, rtol=1e-5, atol=1e-4)


@pytest.mark.long
def test_an_ending_that_overflows_shared_memory_is_cut_short(agrees, place, monkeypatch):
    def function(x, weight):
        y = functional.conv2d(x, weight)
        return y.softmax(1) * y.softmax(3)

    class Fixed(Rule):
        def tiling(self, outcomes):
            return Tiling("fma", (1, 16, 16), 32, down=2, chunks=1, stepped=2)

    given, agent = (torch.randn(2, 4, 18, 18), torch.randn(32, 4, 3, 3)), Fixed()
    (whole,) = products_in(agrees(function, *given, agent=agent))
    smaller = programs.target_of(place)._replace(shared_bytes=whole.shared - 1)
    monkeypatch.setattr(programs, "target_of", lambda _: smaller)
    torch.compiler.reset()
    (cut,) = products_in(agrees(function, *given, agent=agent))
    assert cut.shared < whole.shared


def test_a_reduction_across_warps_leaves_the_swizzled_stages_aligned(agrees):
    x, weight = torch.randn(70, 128).bfloat16(), torch.randn(304, 128).bfloat16()
    agent = Using("mma", chunks=8, parts=1)
    kernels = agrees(lambda a, b: (a @ b.T).float().sin().sum(), x, weight, agent=agent)
    sizes = re.findall(r"\.shared \.align .*\[(\d+)]", products_in(kernels)[0].ptx)
    assert sizes and not any(int(size) % 1024 for size in sizes)


def test_a_load_applies_a_map_and_an_ending_reduces(agrees):
    def function(x, scale, weight):
        return functional.max_pool2d(functional.conv2d(x * scale, weight), 2).amin(1)

    given = torch.randn(2, 4, 18, 18), torch.randn(4, 1, 1), torch.randn(8, 4, 3, 3)
    kernels = agrees(function, *given, reparse=True)
    assert len(products_in(kernels)) == 1
    assert max(size for x in kernels for size in x.sizes) == given[0].nbytes


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: torch.nn.Conv1d(6, 8, 3, stride=2, dilation=2, groups=2), (3, 6, 400)),
        (lambda: torch.nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1), (2, 8, 6, 7)),
        (lambda: torch.nn.Conv3d(3, 3, 2, padding=1, groups=3), (2, 3, 4, 5, 6)),
    ],
)
def test_both_gradients_of_a_convolution(place, layer, shape):
    def with_gradients(way):
        def both(model, x):
            result = way(model, x.requires_grad_())
            return result, torch.autograd.grad(result, [x, *model.parameters()], result.cos())

        return both

    def call(model, x):
        return model(x)

    model, x = layer().to(place).double(), torch.randn(shape, device=place).double()
    ours = torch.compile(call, backend="ptxgym", options={"strict": True}, fullgraph=True)
    accuracy.check(with_gradients(ours)(model, x), with_gradients(call)(model, x), None, 1e-12)


@pytest.mark.parametrize("zero", [0, 1, 8, 15])
def test_four_bit_weights_unpack_exactly_without_a_conversion(agrees, place, zero):
    words = torch.randint(1 << 32, (5, 64)).int()
    (kernel,) = agrees(lambda x: (unpacked(x) - zero).float(), words, reparse=True)
    assert "I2F" not in kernel.sass


def test_an_agent_can_leave_the_dequantiser_out(agrees):
    class Converting(Rule):
        def dequantises(self):
            return False

    words, x = torch.randint(1 << 32, (24, 32)).int(), torch.randn(256).bfloat16()
    given = x, words, torch.randn(24, 2).bfloat16()
    for agent in (Rule(), Converting()):
        torch.compiler.reset()
        (kernel,) = agrees(int4_gemv, *given, agent=agent)
        assert ("I2F" in kernel.sass) == isinstance(agent, Converting)


def test_a_layer_with_a_bias_has_a_reference_in_float64():
    layer, x = torch.nn.Conv2d(2, 3, 3), torch.randn(1, 2, 5, 5)
    for exact in (
        accuracy.in_float64(layer, [x]),
        accuracy.in_float64(lambda f, x: f(x), [layer, x]),
    ):
        assert exact.dtype is torch.float64
        torch.testing.assert_close(exact.float(), layer(x))
    assert layer.bias.dtype is torch.float32


@pytest.mark.parametrize(("case", "has_blocks"), [("depthwise-7x7", True), ("rope", False)])
def test_only_windows_that_overlap_are_computed_in_blocks(monkeypatch, case, has_blocks):
    monkeypatch.setattr(programs, "target_of", lambda _: Target())
    function, shapes, dtype = CASES[case]
    inputs = [torch.empty(x, dtype=dtype) for x in shapes]
    graph = make_fx(lambda *x: [function(*x)], tracing_mode="fake")(*inputs)
    (kernel,) = program_of(graph, inputs).kernels
    assert ("in blocks" in kernel.schedule) == has_blocks


def test_a_batch_norm_stays_in_the_kernel_of_a_depthwise_convolution(agrees):
    class Storing(Rule):
        def stores(self, cut):
            return cut.elements == 8 or super().stores(cut)

    def function(x, weight, mean, variance):
        found = functional.conv2d(x, weight, padding=1, groups=8)
        return functional.batch_norm(found, mean, variance).relu()

    inputs = torch.randn(2, 8, 9, 9), torch.randn(8, 1, 3, 3), torch.randn(8), torch.rand(8) + 1
    assert {"convolution", "relu"} <= {*agrees(function, *inputs, agent=Storing())[-1].operations}


@pytest.mark.parametrize("settings", [{}, {"weight": True, "label_smoothing": 0.1}])
def test_a_loss_stores_nothing_wider_than_its_logits(place, settings):
    def function(x, weight, labels):
        return functional.cross_entropy((x @ weight.T).float(), labels, **settings)

    x, weight = (torch.randn(n, 16, device=place).half().requires_grad_() for n in (24, 301))
    settings = settings | {"weight": torch.rand(301, device=place) if settings else None}
    labels = torch.randint(301, (24,), device=place).index_fill(0, x.new_ones(1).long(), -100)
    ours = torch.compile(function, backend="ptxgym", options={"strict": True, "agent": "rule"})
    with recording() as ran:
        found = [torch.autograd.grad(f(x, weight, labels), (x, weight)) for f in (ours, function)]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-2)
    assert 4 * 24 * 301 not in {y for program, _ in ran for x in program.kernels for y in x.sizes}


@pytest.mark.parametrize(("shows", "retains"), [(False, False), (True, False), (False, True)])
def test_a_gradient_overwrites_a_saved_array_only_if_nobody_can_see_it(
    place, monkeypatch, shows, retains
):
    def function(x, weight):
        y = x @ weight
        return y.sin().sum(), (y if shows else x).detach()

    def steps(way):
        for _ in range(5):
            loss, seen = way(x, weight)
            for _ in range(1 + retains):
                found = torch.autograd.grad(loss, (x, weight), retain_graph=retains)
        return *found, seen

    monkeypatch.setattr("ptxgym.compiler.executable.memory._LEAST_DONATED_BYTES", 0)
    x, weight = (torch.randn(y, device=place, requires_grad=True) for y in ((40, 16), (16, 48)))
    options = {"strict": True}
    with recording() as ran:
        found = steps(torch.compile(function, backend="ptxgym", options=options))
    torch.testing.assert_close(found, steps(function), atol=1e-3, rtol=1e-3)
    backward = ran[-1][0].executable
    taken = [array.alias for array in backward.arrays if array and array.alias is not None]
    assert any(number < backward.num_inputs for number in taken) == (not shows and not retains)


@pytest.mark.parametrize("dim", [0, -1])
def test_one_mark_in_each_line_is_a_map_that_checks_its_index(agrees, place, dim):
    def function(at, values):
        return torch.full((7, 7), 2.0, device=at.device).scatter(dim, at, values) + 1

    at, values = torch.randint(7, (7,)).unsqueeze(dim), torch.randn(8, 8)
    assert len(agrees(function, at, values)) == 1
    if place == "cpu":
        with pytest.raises(IndexError):
            torch.compile(function, backend="ptxgym")(at + 7, values)
