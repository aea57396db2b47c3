"""The memory-bound kernels of a backward pass: norms, pooling, interpolation and scatters."""

import functools

import pytest
import torch
from torch import randint, randn
from torch.nn import functional

from ptxgym.compiler import Chance, Rule
from ptxgym.nn_ptx.backend import accuracy
from ptxgym.nn_ptx.backend.explaining import recording
from support.gradients import with_gradients
from support.layers import moved

long = functools.partial(pytest.param, marks=pytest.mark.long)


@pytest.fixture
def trains(place):
    """Holds a function and its gradients to eager PyTorch, and returns the backward kernels."""

    def check(function, *inputs, dynamic=False, **options):
        inputs = [moved(x, place).requires_grad_(x.is_floating_point()) for x in inputs]
        settings = {"options": {"strict": True} | options, "dynamic": dynamic, "fullgraph": True}
        compiled = torch.compile(function, backend="ptxgym", **settings)
        with recording() as ran:
            accuracy.check_call(with_gradients(function), with_gradients(compiled), inputs)
        return next(program for program, _ in ran if program.is_backward).kernels

    return check


def saved_by(function, *inputs):
    """The tensors that a compiled function keeps for its backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        torch.compile(function, backend="ptxgym", options={"strict": True})(*inputs)
    return saved


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def has_atomics(kernels):
    return any("RED." in kernel.sass for kernel in kernels)


def layer_norm(x, scale, shift):
    return functional.layer_norm(x + shift, scale.shape, scale, shift)


def rms_norm(x, scale, _):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("norm", [layer_norm, long(rms_norm)])
def test_a_norms_gradients_read_their_inputs_once(trains, norm):
    x, scale, shift = (randn(shape).bfloat16() for shape in ((3, 367, 72), (72,), (72,)))
    kernels = trains(norm, x, scale, shift)
    assert sum(kernel.bytes_moved for kernel in kernels) < 4.5 * x.nbytes  # Two passes take 5.


class AnyBands(Chance):
    """Its reductions always share their kernel."""

    stores, fuses = Rule.stores, Rule.fuses

    def parts(self, work, target, is_spread):
        return 1

    def band(self, rows, columns, target):
        return self._random.choice([5, 16, 37])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(30))
def test_both_axes_are_reduced_under_any_schedule(trains, seed):
    dtype = [torch.float32, torch.bfloat16, torch.float64][seed % 3]
    columns = [131, 40, 1000, 12, 2304][seed % 5]
    inputs = (randn(shape).to(dtype) for shape in ((3, 37, columns), (columns,), (columns,)))
    norm = [layer_norm, rms_norm][seed % 2]
    kernels = trains(norm, *inputs, agent=AnyBands(seed), dynamic=seed % 4 == 1)
    assert any("down bands" in kernel.schedule for kernel in kernels)


@pytest.mark.long
def test_the_extremes_of_rows_and_columns_share_a_kernel(agrees):
    def extremes(x):
        return x.amax(0), x.amin(1), (x - x.amin(1, keepdim=True)).amin(0)

    kernels = agrees(extremes, randint(-900, -5, (1203, 50)))
    assert "down bands" in kernels[0].schedule


@pytest.mark.parametrize("rows", [long(1200), 1201])
def test_a_long_variance_reads_its_input_once(agrees, rows):
    x = randn(rows, 40) + 1000
    kernels = agrees(lambda x: torch.var_mean(x, 0), x)
    assert sum(kernel.bytes_moved for kernel in kernels) < 1.5 * x.nbytes


@pytest.mark.parametrize("activation", [functional.relu, long(functional.relu6)])
def test_a_batch_norm_saves_only_its_input_for_an_activation(place, trains, activation):
    def layer(x, scale, shift):
        return activation(functional.batch_norm(x, None, None, scale, shift, True)) * 2

    inputs = last(randn(3, 6, 17, 19)), randn(6) * 4, randn(6)
    trains(layer, *inputs)
    saved = saved_by(layer, *(x.to(place).requires_grad_() for x in inputs))
    assert sum(x.nbytes for x in saved) < 1.1 * inputs[0].nbytes


@pytest.mark.long
def test_a_cast_there_and_back_is_not_saved(place, trains):
    def adapter(x, weight):
        hidden = x @ weight
        return hidden.sin() + hidden.float().bfloat16() @ weight

    inputs = randn(90, 8).bfloat16(), randn(8, 8).bfloat16()
    trains(adapter, *inputs)
    saved = saved_by(adapter, *(x.to(place).requires_grad_() for x in inputs))
    assert len({x.data_ptr() for x in saved if x.numel() == 720}) == 2  # x and hidden


POOLINGS = [
    (lambda x: functional.max_pool2d(x, 3, 2, 1), (2, 5, 14, 10)),
    long(lambda x: functional.max_pool2d(x, (3, 2), (2, 3), 1, (2, 1), True), (2, 3, 11, 131)),
    # With channels last and padding, eager's own gradient is wrong on a GPU.
    long(lambda x: functional.avg_pool2d(x.contiguous(), 3, 2, 1, True, False), (2, 5, 12, 9)),
    long(lambda x: functional.adaptive_max_pool2d(x, (4, 9)), (2, 3, 11, 5)),
    long(lambda x: functional.max_pool2d(x, 7, 1, 3), (2, 3, 9, 8)),
    long(lambda x: functional.max_pool3d(x, 2, 2, 0, 2), (2, 3, 6, 8, 7)),
    long(lambda x: functional.avg_pool3d(x, 3, 2, 1), (2, 3, 6, 8, 7)),
    long(lambda x: functional.adaptive_avg_pool2d(x, (3, 14)), (2, 3, 12, 7)),
]


@pytest.mark.long
@pytest.mark.parametrize("pool", [functional.max_pool2d, functional.avg_pool2d])
@pytest.mark.parametrize("window", [(11, 11, 0), (7, 1, 3)])
def test_large_windows_with_a_thread_for_each_result(agrees, monkeypatch, pool, window):
    monkeypatch.setattr("ptxgym.compiler.graph.operators.pooling._MANY_RESULTS", 0)

    def with_gradient(x):
        result, pull_back = torch.func.vjp(lambda x: pool(x, *window), x)
        return result, pull_back(result.detach().round())

    assert all(
        x.schedule.startswith("map") for x in agrees(with_gradient, torch.randn(2, 3, 23, 25))
    )


@pytest.mark.parametrize(("pool", "shape"), POOLINGS)
def test_a_poolings_gradient_is_a_gather(trains, pool, shape):
    assert not has_atomics(trains(pool, last(randn(shape).round())))  # It has ties.


@pytest.mark.long
def test_a_max_pooling_saves_a_byte_for_each_result(place):
    x = randn(2, 8, 20, 20, device=place, requires_grad=True)
    saved = saved_by(lambda x: functional.max_pool2d(x.sin(), 3, 2, 1), x)
    assert sum(y.nbytes for y in saved) == x.nbytes + x.numel() // 4


INTERPOLATIONS = [
    ("bilinear", (2, 3, 7, 9), {"scale_factor": 2}),
    long("bicubic", (1, 2, 9, 5), {"size": (4, 17), "align_corners": True}),
    long("nearest", (2, 3, 7, 9), {"size": (16, 5)}),
    long("bilinear", (2, 3, 7, 9), {"scale_factor": (1.7, 0.6)}),
    long("bilinear", (2, 3, 1, 4), {"size": (5, 64), "align_corners": True}),
    long("bicubic", (1, 2, 9, 5), {"scale_factor": 3}),
    long("linear", (2, 3, 100), {"size": 1}),
    long("trilinear", (1, 2, 3, 4, 5), {"size": (7, 3, 10)}),
    long("nearest-exact", (2, 3, 7, 9), {"size": (16, 5)}),
    long("nearest", (1, 2, 3, 4, 5), {"scale_factor": 2}),
]


@pytest.mark.parametrize(("mode", "shape", "settings"), INTERPOLATIONS)
def test_an_interpolations_gradient_is_a_gather(trains, mode, shape, settings):
    kernels = trains(lambda x: functional.interpolate(x, mode=mode, **settings), randn(shape))
    assert not has_atomics(kernels)


@pytest.mark.parametrize(
    ("taps", "settings", "shape", "layout"),
    [
        ((3, 3), {"stride": 2, "padding": 1}, (2, 6, 10, 16), last),
        long((3, 3), {"padding": 1}, (3, 6, 19, 14), last),
        long((5, 5), {"stride": 2, "padding": 2}, (2, 6, 11, 13), torch.clone),
        long((7, 7), {"padding": 3}, (2, 6, 9, 12), last),
        long((2, 11), {"stride": (3, 2), "dilation": (2, 3)}, (2, 6, 12, 41), last),
        long((1, 1), {"stride": 2}, (2, 6, 8, 8), last),
    ],
)
def test_the_gradients_of_a_depthwise_convolution(trains, taps, settings, shape, layout):
    def convolution(x, weight):
        return functional.conv2d(x, weight, groups=6, **settings)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        trains(convolution, layout(randn(shape)), randn(6, 1, *taps))


@pytest.mark.parametrize(
    ("convolution", "weight", "groups"),
    [(functional.conv2d, (96, 4, 3, 3), 12), long(functional.conv_transpose2d, (48, 8, 2, 3), 6)],
)
def test_narrow_groups_share_a_tile_and_keep_their_own_gradients(
    trains, convolution, weight, groups
):
    x = last(randn(2, 48, 9, 10)).bfloat16()
    x[0, 0, 4, 4] = torch.inf
    kernels = trains(lambda x, y: convolution(x, y, groups=groups), x, randn(weight).bfloat16())
    assert any(kernel.multiplications for kernel in kernels)


@pytest.mark.parametrize("way", ["plain", long("deterministic"), long("dynamic")])
def test_an_embeddings_gradient_writes_its_table_once(trains, monkeypatch, way):
    monkeypatch.setattr("ptxgym.nn_ptx.backend.sizes.buckets._CALL_SECONDS", -1)  # No growth.
    tokens = torch.cat([randint(3001, (3, 50)), randint(9, (3, 21))], 1)
    table = randn(3001, 24).bfloat16()
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(way == "deterministic")
    try:
        kernels = trains(
            lambda tokens, table: functional.embedding(tokens, table, padding_idx=4),
            tokens,
            table,
            dynamic=way == "dynamic",
        )
    finally:
        torch.use_deterministic_algorithms(before)
    assert max(size or 0 for kernel in kernels for size in kernel.sizes) < 2 * table.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, long(torch.float16), long(torch.float32)])
@pytest.mark.parametrize("approximate", ["none", long("tanh")])
def test_a_gelus_slope_at_every_bfloat16(agrees, approximate, dtype):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    x = x[x.abs() < 1000].to(dtype)
    slope = functools.partial(torch.ops.aten.gelu_backward, approximate=approximate)
    agrees(lambda x: slope(torch.ones_like(x), x), x)


@pytest.mark.long
def test_the_gradient_of_a_loss_sums_nothing_and_loads_once_for_each_row(trains):
    targets = randint(2051, (257,))
    targets[::7] = -100
    kernels = trains(functional.cross_entropy, randn(257, 2051), targets, agent="rule")
    assert not any("reduce" in kernel.schedule for kernel in kernels)
    assert "map along" in kernels[-1].schedule


def test_a_sum_over_one_mark_counts_the_other_terms(agrees):
    def marked(at, value):
        return value.new_full((70, 50), 0.25).scatter(1, at, value).square().sum(1)

    (kernel,) = agrees(marked, randint(50, (70, 1)), randn(70, 1))
    assert "reduce" not in kernel.schedule


@pytest.mark.long
def test_a_few_columns_are_added_to_zeros(agrees):
    def added(index, values):
        return values.new_zeros(3, 2001, 11).index_add(1, index, values)

    agrees(added, randint(40, (70,)) * 50, randn(3, 70, 11))


def test_rows_are_added_in_vectors(agrees, hopper):
    def messages(x, sources, targets):
        return torch.zeros_like(x).index_add(0, targets, x[sources])

    kernels = agrees(messages, randn(301, 64), *randint(301, (2, 4500)))
    assert "red.global.add.v" in kernels[-1].ptx


@pytest.mark.parametrize(
    ("dtype", "how"),
    [(torch.int64, "sum"), long(torch.float32, "amax"), long(torch.float32, "sum")],
)
def test_a_histogram_has_a_copy_in_shared_memory(agrees, dtype, how):
    def histogram(start, bins, values):
        return start.scatter_reduce(0, bins, values, how)

    values = randint(-(1 << 33), 1 << 33, (20_011,))  # Their sums carry into the high words.
    values = values if dtype is torch.int64 else randn(20_011).round()
    kernels = agrees(histogram, values[:37].clone(), randint(35, (20_011,)), values)
    assert "copies in shared memory" in kernels[-1].schedule
