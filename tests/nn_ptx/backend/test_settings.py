"""PyTorch's global settings. Each applies at once, and none stays behind in a cached plan."""

import contextlib
import math

import pytest
import torch
from torch import nn, randint, randn
from torch.autograd import forward_ad
from torch.nn import functional

from ptxgym.nn_ptx.backend import FallbackWarning, accuracy, settings
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.nn_ptx.backend.running import timing


def compiled(function, **options):
    return torch.compile(function, backend="ptxgym", options=options)


@contextlib.contextmanager
def changed(setter, value, before):
    setter(value)
    try:
        yield
    finally:
        setter(before)


def deterministic():
    return changed(torch.use_deterministic_algorithms, True, False)


def gradient_of(function):
    def gradient(x, *rest):
        result = function(x := x.detach().requires_grad_(), *rest)
        return torch.autograd.grad(result, x, result.detach().cos())[0]

    return gradient


SCATTERS = {
    "index_add": lambda x, at, values: x.index_add(0, at, values),
    "index_put": lambda x, at, values: x.index_put((at,), values, accumulate=True),
    "mean": lambda x, at, values: x.scatter_reduce(0, at[:, None].expand(-1, 8), values, "mean"),
    "last one stays": lambda x, at, values: x.index_put((at,), values),
}


def repeats_in_any_order(function, *inputs, times=6):
    return (
        len({function(*inputs).view(torch.uint8).cpu().numpy().tobytes() for _ in range(times)})
        == 1
    )


@pytest.mark.parametrize("name", SCATTERS)
def test_a_deterministic_scatter_is_right_and_repeats(agrees, place, name):
    inputs = [x.to(place) for x in (randn(5, 8), randint(4, (3000,)), randn(3000, 8))]
    ours = compiled(SCATTERS[name], strict=True)
    ours(*inputs)  # The checking mode sees no race, although unequal values share an index.
    with deterministic():
        with recording() as ran:
            accuracy.check(ours(*inputs).cpu(), *(
                SCATTERS[name](inputs[0].to("cpu", x), inputs[1].cpu(), inputs[2].to("cpu", x))
                for x in (torch.float32, torch.float64)
            ))  # fmt: skip
        assert repeats_in_any_order(ours, *inputs)
    assert any("RED.IMAX" in x.sass for x in ran[0][0].kernels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_deterministic_sum_ignores_the_order_of_its_terms(place, dtype):
    limits, at = torch.finfo(dtype), torch.arange(8).repeat(500)
    scales = torch.tensor([1, 1e-20, 1e20, limits.tiny, limits.max / 1e3, 1, 1, 0], dtype=dtype)
    values = randn(4000, dtype=torch.float64).to(dtype) * scales[at]
    values[5], values[6], values[14] = math.inf, math.inf, -math.inf
    exact = [math.fsum(values[n::8].tolist()) for n in range(5)] + [math.inf, math.nan, 0]
    ours, start = (
        compiled(lambda *x: x[0].index_add(0, *x[1:]), strict=True),
        torch.zeros(8).to(dtype),
    )
    with deterministic():
        orders = (torch.randperm(4000) for _ in range(3))
        sums = [ours(*(x.to(place) for x in (start, at[n], values[n]))).cpu() for n in orders]
    expected = torch.tensor(exact, dtype=torch.float64).to(dtype)
    torch.testing.assert_close(sums[0], expected, rtol=limits.eps, atol=0, equal_nan=True)
    assert len({x.view(torch.uint8).numpy().tobytes() for x in sums}) == 1


GRADIENTS = {
    "embedding": (lambda x, at: functional.embedding(at, x), (6, 8)),
    "pooling": (
        lambda x, _: functional.avg_pool2d(functional.max_pool2d(x, 3, 1), 3, 1),
        (2, 9, 9),
    ),
    "bilinear": (lambda x, _: functional.interpolate(x, (9, 11), mode="bilinear"), (1, 2, 4, 5)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_deterministic_gradient_has_no_atomics_on_ordinary_floats(place, name):
    function, shape = GRADIENTS[name]
    inputs = randn(shape, device=place), randint(6, (2000,), device=place)
    ours, eager = gradient_of(compiled(function, strict=True)), gradient_of(function)(*inputs)
    with deterministic(), recording() as ran:
        torch.testing.assert_close(ours(*inputs), eager, atol=1e-3, rtol=1e-4)
        assert repeats_in_any_order(ours, *inputs)
    lines = (line for program, _ in ran for x in program.kernels for line in x.sass.splitlines())
    assert all(x.strip().startswith("@") for x in lines if "RED.FADD" in x)


def test_a_deterministic_product_of_scattered_floats_is_left_to_pytorch():
    ours = compiled(lambda x, at, values: x.scatter_reduce(0, at, values, "prod"))
    with deterministic(), pytest.warns(FallbackWarning, match="order"):
        ours(randn(3), randint(3, (9,)), randn(9))


def test_a_deterministic_plan_does_not_depend_on_timings(monkeypatch):
    monkeypatch.setattr(timing, "kernel_seconds", lambda *_: pytest.fail("it was timed"))
    with deterministic():
        compiled(lambda x: x.sum(1), measurements=4)(randn(9, 300))


def test_deterministic_mode_marks_memory_that_was_never_written(place):
    ours = compiled(lambda x: (torch.empty_like(x), x.new_empty(2, dtype=torch.int8)))
    with deterministic():
        floats, whole = ours(randn(3, device=place))
    assert floats.isnan().all() and whole.tolist() == [127, 127]


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
@pytest.mark.parametrize("end", [torch.sin, torch.linalg.matrix_exp], ids=["ours", "PyTorch's"])
def test_autocast_around_a_backward_pass_changes_no_plan(place, tmp_path, monkeypatch, end):
    def loss(x, weight):
        return end(x @ weight / 8).sum()

    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    x, weight = randn(32, 64, device=place), randn(64, 32, device=place, requires_grad=True)
    expected = torch.autograd.grad(loss(x, weight), weight)
    for casts in (True, False):
        torch.compiler.reset()
        found = compiled(loss)(x, weight)
        with torch.autocast(x.device.type, enabled=casts):
            torch.testing.assert_close(
                torch.autograd.grad(found, weight), expected, atol=1e-3, rtol=1e-4
            )


def test_the_default_type_and_device_apply_at_once(place):
    ours, x = compiled(lambda x: (x / 3, torch.ones(2) * 2)), torch.arange(4, device=place)
    assert [y.dtype for y in ours(x)] == [torch.float32] * 2
    with changed(torch.set_default_dtype, torch.float64, torch.float32), torch.device(place):
        thirds, twos = ours(x)
    assert thirds.tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1], rel=1e-15)
    assert (twos.dtype, twos.device) == (torch.float64, x.device)


def test_flushed_denormals_stay_out_of_later_plans():
    ours, x = compiled(lambda x: x * 1e-40), torch.full([4], 1e10)
    with changed(torch.set_flush_denormal, True, False):
        assert torch.equal(ours(x), x * 1e-40)
    assert torch.equal(ours(x), x * 1e-40) and ours(x).all()


@pytest.mark.parametrize("first", [torch.inference_mode, torch.no_grad])
def test_a_plan_made_in_one_gradient_mode_serves_in_the_others(place, first):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)).to(place), randn(4, 8, device=place)
    ours = compiled(model, strict=True)
    for mode in (first, torch.enable_grad, torch.no_grad, torch.inference_mode):
        for _ in range(3):
            with mode():
                y, kept = ours(x.clone()), model[0](x) * 2
            torch.testing.assert_close(y, kept.where(y != 0, 0))
            if y.requires_grad:
                y.sum().backward()


def _setting(owner, name):
    return lambda value: changed(lambda x: setattr(owner, name, x), value, getattr(owner, name))


CUDNN, MATMUL = torch.backends.cudnn, torch.backends.cuda.matmul
TF32 = {  # Each with whether a matmul and a convolution may then use it.
    "defaults": (contextlib.nullcontext, False, True),
    "cudnn.allow_tf32": (lambda: _setting(CUDNN, "allow_tf32")(False), False, False),
    "conv.fp32_precision": (lambda: _setting(CUDNN.conv, "fp32_precision")("ieee"), False, False),
    "cudnn.enabled": (lambda: _setting(CUDNN, "enabled")(False), False, False),
    "matmul.allow_tf32": (lambda: _setting(MATMUL, "allow_tf32")(True), True, True),
    "matmul precision": (
        lambda: changed(torch.set_float32_matmul_precision, "high", "highest"),
        True,
        True,
    ),
}


@pytest.mark.parametrize("name", TF32)
def test_each_flag_for_tf32_applies_to_a_function_that_has_run(place, name):
    def function(x, weight):
        return x.flatten(0, 2) @ weight.flatten(1)[:, :64], functional.conv2d(x, weight)

    setting, *allowed = TF32[name]
    inputs = randn(2, 16, 16, 64, device=place), randn(64, 16, 3, 3, device=place)
    ours = compiled(function)
    if place != "cpu":
        ours(*inputs)
    with setting():
        assert [*map(settings.current().allows_tf32, ("matmul", "conv"))] == allowed
        if place != "cpu":
            exact = function(*(x.double() for x in inputs))
            errors = map(accuracy.relative_error, ours(*inputs), exact)
            assert [x > 1e-5 for x in errors] == allowed


def test_nvidias_own_switch_forbids_tf32(monkeypatch):
    monkeypatch.setattr(settings, "_DRIVER_ALLOWS_TF32", False)
    assert not settings.current().allows_tf32("conv")


@pytest.mark.parametrize(
    "name", ["allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"]
)
@pytest.mark.parametrize("allowed", [False, True])
def test_sums_stay_in_float32_whatever_shorter_ones_are_allowed(place, name, allowed):
    ones = torch.ones(8, 4096, device=place).half()
    with _setting(MATMUL, name)(allowed):
        assert compiled(lambda a, b: a @ b.T)(ones, ones.clone()).eq(4096).all()


def test_forward_mode_gradients_are_left_to_pytorch_and_not_lost(place):
    x, tangent = torch.randn(2, 5, device=place)
    compiled = torch.compile(lambda x: x.sin(), backend="ptxgym")
    compiled(x)
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="forward-mode"):
        found = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, x.cos() * tangent)
    with recording() as ran:
        compiled(x)
    assert ran


def test_a_region_that_turns_autocast_off_has_float32_gradients(place):
    def exact(x, weight):
        with torch.autocast(x.device.type, enabled=False):
            return (x @ weight).sin().sum()

    inputs = [torch.randn(16, 16, device=place, requires_grad=True) for _ in range(2)]
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        losses = exact(*inputs), torch.compile(exact, backend="ptxgym")(*inputs)
    gradients = (torch.autograd.grad(loss, inputs) for loss in losses)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_no_cached_graph_holds_an_earlier_value_of_a_float(place):
    def function(x, bound):
        return x * bound + x.clamp(max=bound)

    x, ours = torch.randn(32, device=place), torch.compile(function, backend="ptxgym")
    for bound in (0.1, 0.2, 0.3, 0.4):
        torch.testing.assert_close(ours(x, bound), function(x, bound))


def test_an_assertion_without_a_message_is_kept():
    def function(x):
        torch._assert_async(x.sum() > 0)
        return x + 1

    ours = torch.compile(function, backend="ptxgym")
    assert ours(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises((RuntimeError, IndexError)):
        ours(-torch.ones(2))
