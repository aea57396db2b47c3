"""Each kind of kernel, into each kind of view, placement and write. All memory is poisoned."""

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

from ptxgym.compiler import Rule
from ptxgym.nn_ptx.backend import accuracy
from ptxgym.runtime import toolchain
from support import placements
from support.agents import Using
from support.marks import long_except

_SAMPLE = range(0, placements.PAIRS, len(placements.KERNELS) + 1)  # each use, and each kernel
_SAMPLE = set(_SAMPLE) - {48, 64, 144, 208, 224, 240, 288, 320, 384}  # the slowest


@pytest.mark.parametrize("seed", long_except(range(placements.PAIRS), *_SAMPLE))
def test_a_kernel_and_a_use_agree_with_eager(place, seed):
    assert placements.check(seed, place)


def assigned(y, buffer):
    buffer[:48] = y
    return buffer * 2


LARGER = {
    "rows": lambda y, z: torch.cat([y, z]),
    "columns": lambda y, z: torch.cat([y, z[:48]], 1),
    "one more row": lambda y, z: functional.pad(y, (0, 0, 0, 1), value=2),
    "more columns, fewer rows": lambda y, z: functional.pad(y, (0, 8), value=2)[:44],
    "summed": lambda y, z: torch.cat([y, z]).sum(0),
    "assigned": assigned,
}


@pytest.mark.parametrize("unit", ["tma", "mma"])
@pytest.mark.parametrize("name", LARGER)
def test_an_array_that_is_larger_than_its_product_is_written_whole(agrees, device, name, unit):
    if unit == "tma" and device.is_gpu and device.arch != 90:
        pytest.skip("needs Hopper")
    inputs = [randn(x).half() for x in ((48, 64), (64, 48), (200, 48))]
    agrees(lambda x, w, z: LARGER[name](x @ w, z), *inputs, agent=Using(unit, parts=1))


def test_a_training_step_that_slices_before_a_matmul(place):
    def loss(x, weight):
        return (x[:40, :48] @ weight).tanh().square().sum()

    def step(way):
        return lambda *given: torch.autograd.grad(way(*given), given)

    inputs = [randn(x, device=place, requires_grad=True) for x in ((200, 100), (48, 64))]
    ours = torch.compile(loss, backend="ptxgym", options={"strict": True})
    assert not accuracy.check_call(step(loss), step(ours), inputs).doubt


class Skips(nn.Module):
    """As a UNet's way up, which joins each convolution's result to an earlier one."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.norm = nn.GroupNorm(4, 32)

    def forward(self, x):
        skip = self.down(x)
        return self.norm(torch.cat([self.up(functional.silu(skip)), skip], 1))


@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_a_skip_connection(agrees, place, batch):
    agrees(lambda model, x: model(x), Skips().to(place), randn(batch, 8, 12, 12))


@pytest.mark.parametrize(("count", "rounds"), [(30030, 5), (3 * 7 * 4096, 9)])
def test_a_chain_of_transposes_keeps_its_indices_in_range(agrees, count, rounds):
    def shuffled(x):
        for n in range(rounds):
            x = x.reshape([3, 3, 7][n % 3], -1).t()
        return x.reshape(-1)

    (kernel,) = agrees(shuffled, torch.arange(count), agent="rule")
    assert "LEA.64" not in kernel.sass


@pytest.mark.parametrize("width", [2, 4])
def test_a_short_row_of_gathered_values_can_be_reduced(agrees, width):
    def router(scores, picks):
        return scores.gather(1, picks).sum(1), scores.topk(width).values.softmax(-1)

    agrees(router, randn(4, 8), torch.randint(8, (4, width)), agent="rule", reparse=True)


MANY = {
    "stack": lambda *parts: torch.stack(parts),
    "sums": lambda *parts: torch.stack([sum(parts[n : n + 20]) for n in range(0, 600, 20)]),
}


class Inlining(Rule):
    def stores(self, cut):
        return False


@pytest.mark.long
@pytest.mark.parametrize("name", ["stack", "sums"])
def test_no_kernel_takes_more_arrays_than_its_parameters_hold(agrees, name):
    for kernel in agrees(MANY[name], *map(torch.clone, randn(600)), agent=Inlining()):
        assert len(kernel.sizes) <= 512
        assert not toolchain.find_tool("ptxas") or toolchain.assemble(kernel.ptx, 90)


def test_a_mask_from_data_is_not_read_in_the_padding_around_it(agrees):
    def function(x, mask, index, weight):
        picked = torch.ops.aten._unsafe_masked_index(x, mask, [index], 0)
        return torch.nn.functional.pad(picked, (0, 0, 3, 5)), picked @ weight

    index = torch.randint(9, (70,))
    agrees(function, randn(9, 40), randn(70, 40) > 0, index, randn(40, 48), agent=Inlining())
