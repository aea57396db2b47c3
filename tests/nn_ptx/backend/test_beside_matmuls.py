"""What the TMA loop does besides multiplying: its epilogue's loads, and its spare warps' work."""

import functools
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from ptxgym.nn_ptx.backend import programs
from ptxgym.nn_ptx.backend.explaining import recording
from support import h100
from support.agents import Using
from support.marks import long_except
from support.tma_layers import SMALL_CARD, OnTma


class Eager(Using):
    """Gives the spare warps every job that they can do."""

    def adopts(self, seconds, spare_seconds):
        return spare_seconds != 0


@pytest.fixture(autouse=True)
def small_card(place, hopper, monkeypatch):
    if place == "cpu":
        monkeypatch.setattr(programs, "target_of", lambda _: SMALL_CARD)


def half(*shape):
    return torch.randn(shape).bfloat16()


def seeds(quick, many):
    return [*range(quick), *(pytest.param(x, marks=pytest.mark.long) for x in range(quick, many))]


def fences_its_loads(kernel):
    """On a GPU, TMA's next write can overtake a load that only an mbarrier follows."""
    steps = re.findall(r"ld\.shared|fence\.proxy|wgmma\.wait|mbarrier\.arrive\.shared", kernel.ptx)
    return "ld.shared fence.proxy mbarrier" in (text := " ".join(steps)) and (
        "ld.shared mbarrier" not in text
    )


def test_a_residual_and_a_mask_come_through_the_ring(agrees):
    def layer(x, weight, residual, mask):
        return functional.layer_norm((x @ weight.T) * mask + residual, (112,))

    given = half(700, 72), half(112, 72), torch.randn(700, 112), torch.rand(700, 112) < 0.5
    agent = Using("tma", width=128, cluster=2, alternates=False, parts=1)
    (kernel,) = agrees(layer, *given, agent=agent, reparse=True)
    assert "ld.global" not in kernel.ptx
    assert fences_its_loads(kernel)


@pytest.mark.parametrize("cluster", [1, 2])
def test_a_stage_is_not_refilled_while_slow_stores_hold_up_its_loads(gpu, cluster, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    a, b = (torch.randn(rows, 512, device="cuda") for rows in (1152, 8192))
    scales = torch.randn(1152, 8192, device="cuda")
    agent = Using("tma", box=(1, 128), width=208, cluster=cluster, alternates=False, parts=1)
    ours = torch.compile(lambda: a @ b.T * scales, backend="ptxgym", options={"agent": agent})
    wanted = a @ b.T * scales
    assert torch.stack([(ours() - wanted).abs().max() for _ in range(300)]).max() < 0.5


WHOLE_TILES = {
    "repeated": lambda y, table: y + table[0, :128],
    "sliced": lambda y, table: y + table[:, :128],
    "padded": lambda y, table: y.flatten(0, 1) + functional.pad(table[0, :128], (0, 0, 0, 128)),
    "heads": lambda y, table: y.view(256, 2, 64).transpose(0, 1).contiguous(),
    "columns": lambda y, table: y.view(256, 2, 64) + table.view(256, 4, 128)[:, :2, :64],
}


@pytest.mark.parametrize("name", long_except(WHOLE_TILES, "repeated", "padded", "heads"))
def test_an_array_that_jumps_between_tiles_is_not_taken_for_a_matrix(agrees, name):
    def layer(x, weight, table):
        return WHOLE_TILES[name](x @ weight.T, table)

    given = half(2, 128, 64), half(128, 64), half(2, 512, 128)
    agrees(layer, *given, agent=Using("tma", width=64, alternates=False, parts=1))


@pytest.mark.parametrize("seed", seeds(0, 40))
def test_an_epilogues_matrices_under_random_tilings(agrees, seed):
    def layer(x, weight, first, second):
        y = torch.ops.aten.gelu_backward(x @ weight, first[:, 1:])
        return y + second, y.float().sum(1) if seed % 2 else y

    columns, dtype = 16 * (5 + seed), (torch.bfloat16, torch.float32, torch.int8)[seed % 3]
    second = torch.randn(300, columns).to(dtype)
    given = half(2, 300, 72), half(2, 72, columns), half(2, 301, columns), second
    agrees(layer, *given, agent=OnTma(seed))


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_a_weight_gradients_kernel_sums_the_bias_gradient(agrees, seed):
    def gradients(gradient, x, old):
        product = gradient.T @ x if seed % 2 else x.T @ gradient
        return product + (old if seed % 2 else old.T), gradient.sum(0).float()

    rows, columns = 200 + 131 * (seed % 7), 72 + 40 * (seed % 11)
    given = half(rows, columns), half(rows, 136), half(columns, 136)
    kernels = agrees(gradients, *given, agent=OnTma(seed), reparse=True)
    assert "sum" in kernels[0].operations and "TMA" in kernels[0].schedule
    assert not any(given[0].nbytes in kernel.sizes for kernel in kernels[1:])
    assert fences_its_loads(kernels[0])


@pytest.mark.long
def test_a_sum_that_its_matmul_needs_keeps_its_kernel(agrees):
    def covariance(x):
        return (x - x.sum(0) / len(x)).T @ x

    agrees(covariance, half(200, 72), agent=Using("tma"))


def test_spare_warps_cast_weights_and_finish_sums(agrees):
    def layers(x, first, second, third, other):
        for weight in (first, second, third):
            x = (x @ weight.bfloat16().T).relu()
        return x, other.sum(0), (x[:, 0] * 2).float()

    weights = (torch.randn(shape) / 8 for shape in ((72, 72), (104, 72), (72, 104)))
    given = half(150, 72), *weights, torch.randn(37, 203)
    kernels = agrees(layers, *given, agent=Eager("tma", parts=1), reparse=True)
    assert sum(map(int, re.findall(r"(\d) side job", str([x.schedule for x in kernels])))) == 3


@pytest.mark.long
def test_a_mask_from_spare_warps_is_the_one_that_its_own_kernel_draws(place):
    def dropped(x, weight):
        return torch.native_dropout((x @ weight).relu() @ (weight * 2), 0.3, True)

    def result(adopts):
        agent = Using("tma", parts=1)
        agent.adopts = lambda *_: adopts
        torch.manual_seed(0)
        torch.compiler.reset()
        with recording() as ran:
            found = torch.compile(dropped, backend="ptxgym", options={"agent": agent})(x, weight)
        assert (
            any("side job" in x.schedule and "dropout" in x.name for x in ran[0][0].kernels)
            == adopts
        )
        return found

    x, weight = half(150, 72).to(place), half(72, 72).to(place)
    torch.testing.assert_close(result(True), result(False), atol=0, rtol=0)


@pytest.mark.long
def test_a_job_reads_an_input_before_that_changes(agrees):
    def step(x, weight, state):
        old = state * 2
        state.index_add_(0, torch.arange(3, device=x.device), x[:3].float())
        return old, (x @ weight) @ weight

    agrees(step, half(150, 72), half(72, 72), torch.randn(9, 72), agent=Eager("tma", parts=1))


@pytest.mark.long
def test_channels_first_results_leave_in_vectors(agrees):
    given = half(3, 24, 10, 12), half(72, 24, 3, 3), half(72)
    convolve = functools.partial(functional.conv2d, padding=1)
    kernels = agrees(convolve, *given, agent=Using("tma", width=64, parts=1), reparse=True)
    assert "st.global.v4" in kernels[-1].ptx and "st.global.u16" not in kernels[-1].ptx


@pytest.mark.long
def test_phases_that_would_store_parts_of_sectors_keep_to_the_staged_loop():
    spread = functools.partial(functional.conv_transpose2d, stride=2)
    given = (torch.empty(x, dtype=torch.half) for x in ((32, 64, 128, 128), (64, 64, 4, 4)))
    assert not any(kernel.maps for kernel in h100.kernels_of(spread, list(given)))


@pytest.mark.parametrize("graphs", [pytest.param(False, marks=pytest.mark.long), True])
def test_the_gradient_of_ragged_logits_overwrites_them(place, monkeypatch, graphs):
    def loss(x, weight, bias):
        return functional.cross_entropy(
            functional.linear(x, weight, bias).flatten(0, 1).float(), labels
        )

    monkeypatch.setattr("ptxgym.compiler.executable.memory._LEAST_DONATED_BYTES", 0)
    given = [half(*shape).to(place).requires_grad_() for shape in ((2, 131, 16), (203, 16), (203,))]
    labels = torch.randint(203, (262,), device=place)
    options = {"strict": True, "graphs": graphs, "agent": "rule"}
    with recording() as ran:
        found = torch.autograd.grad(
            torch.compile(loss, backend="ptxgym", options=options)(*given), given
        )
    wanted = torch.autograd.grad(loss(*(x.double() for x in given)), given)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=2e-2)
    backward = ran[-1][0].executable
    (gradient,) = (x for x in backward.arrays if x and not x.is_given and x.nbytes >= 2 * 262 * 203)
    assert gradient.alias < backward.num_inputs


@pytest.mark.long
def test_an_mlps_casts_masks_and_bias_gradients_take_no_passes():
    linears = [nn.Linear(768, 3072), nn.Linear(3072, 768), nn.Linear(768, 768)]
    model = nn.Sequential(linears[0], nn.GELU(), linears[1], nn.Dropout(), linears[2])
    with torch.autocast("cpu"):
        kernels = h100.kernels_of(model, [torch.empty(4096, 768, dtype=torch.bfloat16)], True)
    alone = [x for x in kernels[1:] if not x.multiplications and x.bytes_moved > 1e6]
    assert not alone
