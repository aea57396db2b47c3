"""What only looks equal stays apart: random draws, the two zeros, and two inputs' gradients."""

import functools

import pytest
import torch
from torch import randn
from torch.nn import functional

from support.marks import long_except

strictly = functools.partial(torch.compile, backend="ptxgym", options={"strict": True})
DRAWS = {
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 1000),
    "uniform_": lambda x: torch.empty_like(x).uniform_(),
    "exponential_": lambda x: torch.empty_like(x).exponential_(),
    "dropout": functional.dropout,
    "attention": lambda x: functional.dropout((x @ x.mT / 16).softmax(-1)) @ x,
}


@pytest.mark.parametrize("name", long_except(DRAWS, "randn_like"))
def test_two_draws_in_a_training_step_differ(place, name):
    def step(x):
        return (x * DRAWS[name](x)).sin() - (x * DRAWS[name](x)).sin()

    x = randn(2, 16, 16, device=place, requires_grad=True)
    difference = strictly(step)(x)
    (gradient,) = torch.autograd.grad(difference.sum(), x)
    assert min(difference.count_nonzero(), gradient.count_nonzero()) > x.numel() / 3


def test_the_two_zeros_keep_their_signs(place):
    def step(x):
        return x.copysign(x * 0.0) - x.copysign(x * -0.0)

    x = randn(8, device=place, requires_grad=True)
    torch.testing.assert_close(strictly(step)(x), 2 * x)


def test_two_inputs_never_share_a_gradients_memory(place):
    a, b = (randn(shape, device=place, requires_grad=True) for shape in ([12], [3, 4]))
    step = strictly(lambda a, b: (a + b.view(-1)).square().sum())
    for _ in range(2):
        step(a, b).backward()
    torch.testing.assert_close(a.grad, 4 * (a + b.view(-1)))
    torch.testing.assert_close(a.grad, b.grad.view(-1))
