"""Scalars, the edges of ranges, and programs that use PyTorch's other machinery."""

import copy
import math
import operator

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional

from ptxgym.nn_ptx.backend import accuracy


def compiled(function, **options):
    return torch.compile(function, backend="ptxgym", options=options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_python_float_is_rounded_only_where_eager_rounds_it(place, dtype):
    def function(a, x):
        return a * x, x * a, a / x, a + x, a - x, a < x

    ours, a = compiled(function, strict=True), torch.linspace(0.25, 2, 128, device=place).to(dtype)
    for x in (0.3, 0.7, 1.003, 65536.0, 1e-8):
        torch.testing.assert_close(ours(a, x), function(a, x), rtol=0, atol=0)


@pytest.mark.parametrize("op", [operator.mul, operator.truediv, operator.add])
def test_a_tensor_without_axes_is_rounded_only_where_eager_rounds_it(place, op):
    def function(a, near, far):
        return op(a, near), op(a, far)

    inputs = (
        torch.linspace(1, 2, 128, device=place).bfloat16(),
        tensor(1.003, device=place),
        tensor(1.003),
    )
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rank", "mode", "padding", "corners"),
    [
        (2, "bilinear", "zeros", False),
        (2, "nearest", "zeros", True),
        (2, "bicubic", "zeros", False),
        (2, "bicubic", "reflection", True),
        (2, "bilinear", "reflection", False),
        (3, "bilinear", "border", True),
        (3, "nearest", "zeros", False),
    ],
)
def test_grid_sample_reads_only_the_pixels_around_a_point(agrees, rank, mode, padding, corners):
    image, grid = randn(2, 2, *[7, 6, 9][:rank]), randn(2, *[6] * rank, rank)
    image.flatten(2)[:, :, 0] = tensor([math.nan, math.inf])[:, None]
    agrees(lambda *x: functional.grid_sample(*x, mode, padding, corners), image, grid)


def test_antialiasing_reads_only_the_pixels_under_its_filter(agrees):
    image = randn(1, 1, 20, 23)
    image[0, 0, 0, 0], image[0, 0, 11, 12] = math.nan, math.nan
    agrees(lambda x: functional.interpolate(x, (7, 9), mode="bilinear", antialias=True), image)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_random_numbers_keep_within_their_ranges(place, dtype):
    def drawn(x):
        ends = (2, 3), (-1, 0), (1 << 10, (1 << 10) + 8)
        return (
            *(x.clone().uniform_(*pair) for pair in ends),
            torch.rand_like(x),
            x.clone().exponential_(),
        )

    *uniform, positive = compiled(drawn, strict=True)(
        torch.zeros(1 << 15, dtype=dtype, device=place)
    )
    for x, (low, high) in zip(uniform, [(2, 3), (-1, 0), (1024, 1032), (0, 1)], strict=True):
        assert low <= x.min() <= x.max() < high and x.min() <= low + 0.01
    assert positive.min() > 0 and positive.isfinite().all()


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
def test_integers_from_the_widest_range_differ():
    ours = compiled(lambda x: x + torch.randint(-(2**63), 2**63 - 1, x.shape))
    assert len(ours(torch.zeros(9, dtype=torch.int64)).unique()) == 9


IGNORING = {
    "expanded": lambda a, i: a[:1].expand(4, 4)[i],
    "constant": lambda a, i: torch.ones(4)[i],
    "broadcast sum": lambda a, i: (a[0] + torch.zeros(4, 1)).index_select(0, i),
    "embedding": lambda a, i: functional.embedding(i, torch.full((4, 2), 2.0)),
    "one row": lambda a, i: a[:1].gather(0, i[None] * 2),
    "scalar": lambda a, i: a[0, 0].gather(0, i * 2),
    "into a scalar": lambda a, i: a[0, 0].scatter_add(0, i * 2, a[1, :1]),
}


@pytest.mark.parametrize("name", IGNORING)
def test_an_index_is_checked_though_the_result_does_not_depend_on_it(name):
    ours, a = compiled(IGNORING[name], strict=True), randn(4, 4)
    torch.testing.assert_close(ours(a, tensor([0])), IGNORING[name](a, tensor([0])))
    with pytest.raises(IndexError):
        ours(a, tensor([7]))


def attend(q):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(q, q, q, is_causal=True)


TRANSFORMS = {
    "grad": torch.func.grad(lambda q: attend(q).square().sum()),
    "jvp": lambda q: torch.func.jvp(attend, (q,), (q.cos(),)),
    "vmap": torch.func.vmap(attend),
    "per-sample gradients": torch.func.vmap(torch.func.grad(lambda q: attend(q).sin().sum())),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_attention_under_torch_func(place, name):
    q = randn(2, 2, 8, 16, device=place)
    found = compiled(TRANSFORMS[name], strict=True)(q)
    torch.testing.assert_close(found, TRANSFORMS[name](q), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_that_dynamo_may_trace(layer, trains):
    def step(way):
        def outcome(model, x):
            y = way(model, x)
            return y, trains and torch.autograd.grad(y.sum(), [*model.parameters()])

        return outcome

    def call(model, x):
        return model(x)[0]

    ours, inputs = compiled(call), [layer(8, 8), randn(2, 2, 8)]
    with torch._dynamo.config.patch(allow_rnn=True), torch.set_grad_enabled(trains):
        torch.testing.assert_close(step(ours)(*inputs), step(call)(*inputs))


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
def test_tensor_parallel_training(mesh):
    from torch.distributed.tensor import parallel

    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), randn(4, 8)
    eager, plan = (
        copy.deepcopy(model),
        {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()},
    )
    parallel.parallelize_module(model, mesh, plan)
    for way in (
        torch.compile(model, backend="ptxgym", fullgraph=True, options={"verify": True}),
        eager,
    ):
        way(x).square().sum().backward()
    found = [x.grad.full_tensor() for x in model.parameters()]
    accuracy.check(found, [x.grad for x in eager.parameters()], None, 1e-6)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_soft_margin_keeps_its_small_slopes(place, reduction):
    def loss(x):
        return torch.nn.functional.soft_margin_loss(
            x, torch.ones_like(x), reduction=reduction
        ).sum()

    x = torch.tensor([-2.0, 14, 30], device=place, requires_grad=True)
    slopes = [torch.autograd.grad(f(x), x) for f in (torch.compile(loss, backend="ptxgym"), loss)]
    torch.testing.assert_close(*slopes, atol=0, rtol=1e-5)
