"""The check itself: what it must refuse, what it must pass, and where it cannot tell."""

import dataclasses
import threading
import types
import warnings

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

from ptxgym.nn_ptx.backend import UnverifiedWarning, trees
from ptxgym.nn_ptx.backend.accuracy import WrongResultError, check_call, in_float64, references
from ptxgym.nn_ptx.backend.operations import RULES


def compiled(function, **options):
    return torch.compile(function, backend="ptxgym", options=options)


def hidden(x):
    return torch.ones_like(x).triu(1) > 0


OUTLIERS = {
    "one": lambda y: torch.cat([y.flatten(), y.new_full([1], -1e9)]),
    "mask": lambda y: y.masked_fill(hidden(y), -1e9),
    "added mask": lambda y: y - 1e9 * hidden(y),
    "nearly all": lambda y: y - 1e9 * (1 - torch.eye(len(y), dtype=y.dtype)),
    "least float": lambda y: y.masked_fill(hidden(y), torch.finfo(torch.bfloat16).min),
    "large rows": lambda y: torch.cat([y, y[:3].cos() * 1e6]),
    "growing rows": lambda y: y * torch.logspace(0, 12, len(y), dtype=y.dtype)[:, None],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("size", [2, 100])
@pytest.mark.parametrize("name", OUTLIERS)
def test_large_values_hide_no_error_in_the_small_ones(name, size, dtype):
    def right(x):
        return OUTLIERS[name](x * 1.1)

    def one_sign_wrong(x):
        y = x * 1.1
        y[size // 5, size // 5] *= -1
        return OUTLIERS[name](y)

    x = (randn(size, size) + torch.eye(size) * 4).to(dtype)
    assert not check_call(right, right, [x]).doubt
    with pytest.raises(WrongResultError, match="1 of"):
        check_call(right, one_sign_wrong, [x])


@pytest.mark.parametrize("seed", range(20))
def test_another_order_of_summing_passes_however_the_rows_are_scaled(seed):
    def in_halves(a, b):
        return (a[:, 40:] @ b[40:] + a[:, :40] @ b[:40]).relu()

    torch.manual_seed(seed)
    a, b = randn(300, 96) * 10.0 ** torch.randint(-4, 5, (300, 1)), randn(96, 200)
    assert not check_call(lambda a, b: (a @ b).relu(), in_halves, [a, b]).doubt


@pytest.mark.parametrize("count", [1, 3])
def test_a_loss_that_is_rounded_less_often_than_eagers_passes_and_one_slightly_off_fails(count):
    def loss(x, weight, bias):
        return (x @ weight + bias).bfloat16().float().square().mean((1, 2))

    def rounded_once(*inputs):
        return loss(*(x.double() for x in inputs))

    for seed in range(20):
        torch.manual_seed(seed)
        inputs = [x.bfloat16() for x in (randn(count, 50, 16), randn(16, 24) / 4, randn(24))]
        assert not check_call(loss, rounded_once, inputs).doubt
        with pytest.raises(WrongResultError):
            check_call(loss, lambda *x: rounded_once(*x) * 1.003, inputs)


@dataclasses.dataclass(slots=True)
class Output:
    y: torch.Tensor


CONTAINERS = {
    "dataclass": Output,
    "nested": lambda y: {"a": [Output(y)]},
    "object": lambda y: types.SimpleNamespace(cache=types.SimpleNamespace(keys=[y])),
    "number": lambda y: y.sum().item(),
    "array": lambda y: y.numpy(),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_tensor_is_compared_wherever_it_lies(name):
    def wrong(x):
        return CONTAINERS[name](torch.cat([x[:20], x[20:80] * 0, x[80:]]) * 2)

    x = randn(100, 100)
    check_call(lambda x: CONTAINERS[name](x * 2), lambda x: CONTAINERS[name](x + x), [x])
    with pytest.raises(WrongResultError, match="the result"):
        check_call(lambda x: CONTAINERS[name](x * 2), wrong, [x])


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda layer, x: layer(x) * x.zero_(), "input 1 is wrong"),
        (lambda layer, x: layer.eval()(x) * 0, r"input 0\.num_batches_tracked is wrong"),
        (lambda layer, x: (layer(x) * 0, None), "lacks it"),
        (lambda layer, x: layer(x).double() * 0, "float64"),
    ],
)
def test_a_call_must_leave_its_arguments_as_eager_does(wrong, cause):
    layer, x = nn.BatchNorm1d(4).requires_grad_(False), randn(8, 4)
    with pytest.raises(WrongResultError, match=cause):
        check_call(lambda layer, x: layer(x) * 0, wrong, [layer, x])
    assert layer.training and not layer.running_mean.any()


def test_noise_is_neither_right_nor_wrong():
    def centred(x):
        return (x - x.mean(0)).sum(0)

    for seed in range(40):
        torch.manual_seed(seed)
        x = randn(7, 6)
        assert "own error" in check_call(centred, lambda x: centred(x.flip(0)), [x]).doubt
    with pytest.raises(WrongResultError):
        check_call(centred, lambda x: centred(x) + 1e-3, [x])


def test_verifying_never_refuses_a_gradient_of_zero(place):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16)).to(place)
    with pytest.warns(UnverifiedWarning, match="cannot tell"):
        (
            compiled(model, verify=True)(randn(4, 8, device=place)) * randn(4, 16, device=place)
        ).sum().backward()


RANDOM = {
    "dropout": lambda x: functional.dropout(x.relu(), 0.3),
    "several": lambda x: (
        x.relu() * torch.rand_like(x) + torch.randn_like(x) + x.clone().uniform_(2, 5)
    ),
    "coins": lambda x: (
        x.relu() * torch.bernoulli(torch.full_like(x, 0.5)) + x.clone().exponential_()
    ),
    "channels": lambda x: (
        functional.dropout1d(x.relu(), 0.5) + torch.randint(9, [40], device=x.device)
    ),
}


@pytest.mark.parametrize("name", RANDOM)
def test_both_sides_get_the_same_random_numbers(place, monkeypatch, name):
    x, function = randn(6, 40, device=place), RANDOM[name]
    torch.manual_seed(1)
    unverified = compiled(function, agent="rule")(x)
    torch.manual_seed(1)
    with warnings.catch_warnings(action="error", category=UnverifiedWarning):
        assert torch.equal(compiled(function, agent="rule", verify=True)(x), unverified)
    assert not check_call(function, compiled(function), [x]).doubt
    monkeypatch.setitem(RULES, "relu", RULES["abs"])
    with pytest.raises(WrongResultError):
        compiled(function, agent="random", verify=True)(x)


def test_other_random_numbers_are_a_doubt():
    verdict = check_call(lambda x: x + torch.rand(5), lambda x: x + torch.rand(500)[:5], [randn(5)])
    assert "random numbers" in verdict.doubt


def test_a_copy_keeps_overlaps_and_shares_what_cannot_be_copied():
    whole, layer = randn(20), nn.Linear(2, 2)
    layer.lock = threading.Lock()
    (a, b), method = trees.copies(((whole[1:9], whole[5::2]), layer.forward))
    a.zero_()
    assert b[:2].tolist() == [0, 0] and b[2:].all() and whole.all() and a.data_ptr() % 16 == 4
    assert method.__self__.lock is layer.lock and isinstance(method.__self__.bias, nn.Parameter)
    assert method.__self__.bias.data_ptr() != layer.bias.data_ptr()


def test_in_float64_a_gelus_tail_may_be_better_than_eagers_and_not_worse():
    def exact(x):
        return x * torch.erfc(-x / 2**0.5) / 2

    gelu, x = torch.nn.functional.gelu, torch.linspace(-8, 3, 5000, dtype=torch.float64)
    check_call(gelu, exact, [x])
    with pytest.raises(WrongResultError):
        check_call(gelu, lambda x: exact(x) + 1e-13 * (x < -6), [x])


@pytest.mark.parametrize("mask_shape", [None, (5, 7), (2, 1, 5, 7), (1, 6, 1, 7)])
def test_attention_in_float64_is_the_same_head_by_head(monkeypatch, mask_shape):
    mask, calls = mask_shape and randn(mask_shape, dtype=torch.float64), []

    def with_gradients(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        result = functional.scaled_dot_product_attention(*inputs, attn_mask=mask, enable_gqa=True)
        return result.detach(), *torch.autograd.grad(result.square().sum(), inputs)

    inputs = [randn(2, 6, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 4)]
    whole = references._attention
    monkeypatch.setattr(references, "_MOST_SCORES", 1)
    monkeypatch.setattr(references, "_attention", lambda *x, **y: calls.append(0) or whole(*x, **y))
    expected = with_gradients(*(x.double() for x in inputs))
    torch.testing.assert_close(in_float64(with_gradients, inputs), expected)
    assert len(calls) > 12


def test_a_write_to_an_inputs_last_piece_is_seen(monkeypatch):
    def overwriting(x):
        y = x * 2
        x[-1] += 1
        return y

    monkeypatch.setattr("ptxgym.nn_ptx.backend.accuracy.calls.PIECE", 8)
    check_call(overwriting, overwriting, [randn(30)])
    with pytest.raises(WrongResultError, match="input 0 is wrong: 1 of 30"):
        check_call(lambda x: x * 2, overwriting, [randn(30)])
