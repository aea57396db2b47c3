"""A write to what the backward pass reads never gives wrong gradients."""

import functools
import warnings

import pytest
import torch
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

from ptxgym.nn_ptx.backend import FallbackWarning

strictly = functools.partial(torch.compile, backend="ptxgym", options={"strict": True})


@pytest.mark.parametrize("written", ["input", "weight", "result"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_what_the_backward_pass_reads_is_an_error_as_in_eager(place, written, dynamic):
    def layers(x, weight):
        hidden = x @ weight
        return hidden, hidden @ weight.T

    x, weight = (randn(size, device=place, requires_grad=True) for size in ([8, 12], [12, 6]))
    for way in (layers, strictly(layers, dynamic=dynamic)):
        hidden, y = way(x, weight)
        {"input": x, "weight": weight, "result": hidden}[written].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_result_may_be_overwritten_where_only_a_copy_of_it_is_saved(place):
    def layers(x, weight):
        normed = nn.functional.layer_norm(x, [32])
        return normed, normed.float().bfloat16() @ weight

    x = randn(8, 32, device=place).bfloat16().requires_grad_()
    weight = randn(32, 16, device=place).bfloat16().requires_grad_()
    normed, y = strictly(layers)(x, weight)
    expected = normed.detach().float().sum(0, keepdim=True).T.expand(32, 16)
    normed.detach().zero_()
    y.sum().backward()
    torch.testing.assert_close(weight.grad, expected.bfloat16())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_a_returned_view_of_a_saved_tensor_is_an_error_as_in_eager(place, dynamic):
    def layers(x, weight):
        hidden = [(x * scale).exp() for scale in (1, 2, 3, 4)]
        loss = sum((own @ weight).sum() for own in hidden)
        first, second, third, fourth = hidden
        return loss, first[:, 0], second.view(-1), third.detach().T, *fourth.chunk(2)

    x, weight = (randn(size, device=place, requires_grad=True) for size in ([8, 12], [12, 6]))
    for way in (layers, strictly(layers, dynamic=dynamic)):
        way(x, weight)[0].backward()
        for written in range(1, 5):
            results = way(x, weight)
            results[written].detach().add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                results[0].backward()
        assert way(x, weight)[1].mul_(2).requires_grad


def after_a_copy(x, state):
    loss = (x * state.clone()).sin().sum()
    state.mul_(2)
    return loss


def moving_average(x, state):
    loss = (x - state).square().sum()
    state.lerp_(x.detach().mean(0), 0.3)
    return loss


def through_a_view(x, state):
    loss = (x[:, ::2] * (state[::2] + 1)).sin().sum()
    state[:3] = 7
    return loss


def in_a_checkpoint(x, state):
    loss = checkpoint(lambda x, scale: (x * scale).sin(), x, state + 1, use_reentrant=False).sum()
    state.neg_()
    return loss


def by_assigning_data(x, state):
    loss = (x * (state + 1)).sin().sum()
    state.data = state * 2
    return loss


@pytest.mark.parametrize(
    "step", [after_a_copy, moving_average, through_a_view, in_a_checkpoint, by_assigning_data]
)
def test_the_backward_pass_reads_a_state_as_it_was_before_its_update(place, step):
    compiled, state = torch.compile(step, backend="ptxgym"), randn(16, device=place)
    states = state, state.clone()
    for rows in (4, 6):  # The second has dynamic sizes.
        x = randn(rows, 16, device=place, requires_grad=True)
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            found = torch.autograd.grad(compiled(x, states[0]), x)
        torch.testing.assert_close(found, torch.autograd.grad(step(x, states[1]), x))
        torch.testing.assert_close(*states)
