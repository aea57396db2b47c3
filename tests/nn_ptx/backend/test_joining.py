"""Kernels that share a launch, and scatters that change an input where it lies."""

import random

import pytest
import torch
from torch.nn import functional

from ptxgym.compiler.scheduling.rule import Chance
from support import h100


def parts(kernels):
    return [x.schedule.count("; beside ") + 1 for x in kernels]


@pytest.mark.parametrize(
    ("rows", "depth", "widths"),
    [(1, 200, (192, 70, 70)), (130, 64, (128, 128, 128)), (77, 72, (136, 40, 264))],
)
def test_products_that_share_an_input_are_one_launch(agrees, rows, depth, widths):
    def function(x, q, k, v):
        return functional.linear(x, q).relu(), functional.linear(x, k), functional.linear(x, v) * 2

    inputs = [torch.randn(n, depth, dtype=torch.bfloat16) for n in (rows, *widths)]
    assert max(parts(agrees(function, *inputs))) == 3


def test_products_share_a_launch_though_each_has_its_own_copy_of_the_input(agrees):
    def function(x, *weights):
        normed = functional.rms_norm(x, x.shape[1:], weights[0][0])
        return [functional.linear(normed, y) for y in weights]

    inputs = [torch.randn(128, 128, dtype=torch.bfloat16) for _ in range(4)]
    assert sum(bool(x.multiplications) for x in agrees(function, *inputs)) == 1


@pytest.mark.long
@pytest.mark.parametrize("sizes", [(2048, 768, 768), (128, 768, 768), (4096, 512, 2048)])
def test_large_products_share_a_launch_on_the_copy_engine(agrees, sizes):
    rows, depth, width = sizes
    inputs = [torch.randn(n, depth, dtype=torch.bfloat16) for n in (rows, width, width, width)]
    kernels = agrees(lambda x, *weights: [functional.linear(x, y) for y in weights], *inputs)
    assert parts(kernels)[0] == 3


def test_a_kernel_never_joins_one_that_it_waits_for(agrees):
    def function(x, a, b):
        return (x @ a).softmax(1) @ b + x @ b

    agrees(function, torch.randn(1, 96), torch.randn(96, 96), torch.randn(96, 96))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_any_small_kernels_may_join_and_keep_their_order(agrees, seed):
    rng = random.Random(seed)
    steps = [
        lambda x, y: x.cumsum(1) / 8 + y,
        lambda x, y: x.softmax(0) - y.T,
        lambda x, y: (x @ y / 6).tanh(),
        lambda x, y: x.amax(1, keepdim=True) * y.flip(0),
        lambda x, y: x[y[:, 0].gt(0).long() * 5],
    ]
    order = [(rng.choice(steps), rng.randrange(n), rng.randrange(n)) for n in range(3, 12)]

    def function(*found):
        found = list(found)
        for step, first, second in order:
            found.append(step(found[first], found[second]))
        found[0].add_(found[4])
        return found[3:]

    inputs = [torch.randn(40, 40) for _ in range(3)]
    assert max(parts(agrees(function, *inputs, agent=Chance(seed)))) > 1


def cached(cache, token, at):
    cache.index_copy_(2, at, token)
    return cache.sum(2)


def accumulated(cache, token, at):
    cache.index_add_(2, at, token)


def with_the_old_values(cache, token, at):
    old = cache.sum(2)
    return old + cached(cache, token, at)


def with_a_copy(cache, token, at):
    cache.copy_(new := cache.index_copy(2, at, token))
    return new


def from_itself(cache, token, at):
    return cached(cache, cache[:, :, 1:3] + token, at)


def twice(cache, token, at):
    return cached(cache, token, at) - cached(cache, token * 2, at + 1)


def from_another_array(cache, token, at):
    cache.copy_(cache.flip(2).index_copy(2, at, token))


@pytest.mark.parametrize(
    "function",
    [cached, accumulated, with_the_old_values, with_a_copy, from_itself, twice, from_another_array],
)
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_cache_is_changed_where_it_lies_only_if_nothing_can_tell(agrees, function, has_gaps):
    cache = torch.randn(1, 3, 50, 16)[..., :8] if has_gaps else torch.randn(1, 3, 50, 8)
    kernels = agrees(function, cache, torch.randn(1, 3, 2, 8), torch.tensor([2, 31]))
    if function in (cached, accumulated) and not has_gaps:
        assert sum(x.bytes_moved for x in kernels) < cache.nbytes * ((function is cached) + 0.5)


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x: functional.pad(x[:, :-1].cumsum(1), (1, 0)), 1),
        (lambda x: torch.cat([x[:2] * 3, x.cumprod(0), x[:1]]), 1),
        (lambda x: functional.pad(x.cumsum(1), (0, 5), value=7) + 1, 1),
        (lambda x: functional.pad(x.cumsum(1), (-1, 3)), 2),
        (lambda x: functional.pad(x.cumsum(1), (1, 0, 1, 0)), 2),
        (lambda x: functional.pad(x.cumsum(1).flip(0), (1, 0)), 2),
    ],
)
def test_a_scan_and_its_padding_are_one_kernel_if_it_only_shifts(agrees, function, launches):
    assert len(agrees(function, torch.randn(9, 70))) == launches


@pytest.mark.parametrize(("shape", "launches"), [((1024, 1), 2), ((1, 2048), 1)])
def test_a_rows_result_is_not_broadcast_down_a_column_by_the_rows_own_kernel(shape, launches):
    def function(x, bias):
        least = x.amin(1)
        return least.view(1, -1) + bias if shape[1] == 1 else least.view(-1, 1) + bias

    x = torch.empty((2048, 1024) if shape[1] == 1 else (1024, 2048))
    assert len(h100.kernels_of(function, [x, torch.empty(shape)], agent="rule")) == launches
