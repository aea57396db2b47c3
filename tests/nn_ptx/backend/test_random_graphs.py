"""Random functions under random cuts and schedules."""

import random

import pytest
import torch
from torch.nn import functional

from ptxgym.compiler import Chance, Rule, Schedule
from support.agents import Unfused
from support.marks import long_except

SIZES = [1, 2, 3, 7, 8, 16, 24, 33, 64, 130]


def _steps(rng, x):
    """Each takes the newest value, and an earlier one of its shape."""
    axis, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    size, start, keep = x.shape[axis], rng.randrange(x.shape[axis]), rng.random() < 0.7
    shuffled = rng.sample(x.shape, x.ndim)

    def index(a):
        return (torch.arange(size, device=a.device) * 5 + start) % size

    return [
        lambda a, b: a + b,
        lambda a, b: a * b,
        lambda a, b: torch.where(a > b, a, b * 2),
        lambda a, b: a.tanh() - b,
        lambda a, b: a.transpose(axis, other),
        lambda a, b: a.reshape(shuffled),
        lambda a, b: a.flip(axis) + b,
        lambda a, b: a.narrow(axis, start, size - start),
        lambda a, b: a[..., ::2] * 2,
        lambda a, b: torch.cat([a, b.narrow(axis, 0, start)], axis),
        lambda a, b: functional.pad(a, (start % 3, 1), value=0.5),
        lambda a, b: a.roll(start, axis),
        lambda a, b: a.sum(axis, keepdim=keep or a.ndim == 1) / size,
        lambda a, b: b - a.amax((axis, other) if axis != other else axis, keepdim=True),
        lambda a, b: (a - a.mean(axis, keepdim=True)) * b,
        lambda a, b: a.var(axis, correction=0, keepdim=True) + b,
        lambda a, b: a.softmax(axis) + b,
        lambda a, b: a.cumsum(axis) / size,
        lambda a, b: a.cummax(axis)[0] - b,
        lambda a, b: a.index_select(axis, index(a)) + b,
        lambda a, b: a.index_add(axis, index(a), b),
        lambda a, b: a.sort(axis, descending=keep)[0],
        lambda a, b: (a.double() * 3).to(a.dtype),
    ]


def random_function(rng, x):
    program, values = [], [x]
    for _ in range(rng.randrange(3, 10)):
        step = rng.choice(_steps(rng, values[-1]))
        earlier = rng.choice([n for n, y in enumerate(values) if y.shape == values[-1].shape])
        program.append((step, earlier))
        values.append(step(values[-1], values[earlier]))
    returned = [rng.randrange(1, len(values)), -1]

    def function(x):
        values = [x]
        for step, earlier in program:
            values.append(step(values[-1], values[earlier]))
        return [values[n] for n in returned]

    return function


def check(agrees, seed, **options):
    rng = random.Random(seed)
    x = torch.randn(*rng.choices(SIZES, k=rng.randrange(1, 3)), rng.choice([*SIZES, 256, 1000]))
    x = x[: 1 + 60_000 // x[0].numel()].transpose(0, rng.randrange(x.ndim))
    usual = {"agent": Chance(seed) if seed % 4 else "rule", "reparse": seed < 8}
    agrees(random_function(rng, x), x, **usual | options)


@pytest.mark.parametrize("seed", long_except(range(8), 0, 1, 3, 6))
def test_a_random_graph_agrees_with_eager(agrees, seed):
    check(agrees, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8, 500))
def test_many_random_graphs_agree_with_eager(agrees, seed):
    check(agrees, seed)


@pytest.mark.parametrize("seed", long_except(range(8, 108), 8, 9, 10))
def test_a_random_graph_agrees_when_its_arrays_share_memory(agrees, monkeypatch, seed):
    monkeypatch.setattr("ptxgym.compiler.executable.memory._LEAST_DONATED_BYTES", 0)
    check(agrees, seed, agent=Unfused(seed))


ROWS = {
    "softmax": lambda a: a.softmax(1),
    "argmax": lambda a: a.argmax(1),
    "cumsum": lambda a: (a.float().cumsum(1), a.to(torch.int8).cumsum(0)),
    "columns": lambda a: torch.var_mean(a, 0),
    "map": lambda a: (a > 0, (a * 9).to(torch.int16), a.half()),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("seed", range(3))
def test_long_rows_under_a_random_schedule(agrees, name, seed):
    x = torch.randn(5 + seed, [4096, 5000, 2051][seed]).bfloat16()
    agrees(ROWS[name], x.T.contiguous() if name == "columns" else x, agent=Chance(seed))


RAGGED = {
    "softmax": lambda a, w, _: (a * w).softmax(1),
    "loss": lambda a, _, labels: torch.nn.functional.cross_entropy(a, labels, reduction="none"),
    "slices": lambda a, w, _: (a[:, 3:].argmin(1), (a[:, 1:] - a[:, :-1]).sum(1), a[1:].amax()),
    "scan": lambda a, w, _: (a[:, :-1].float() + w[1:]).cumsum(1),
    "gather": lambda a, w, labels: (w[(a > 0).long()] * a).sum(1) + w[labels],
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("seed", [0, 3, *(pytest.param(x, marks=pytest.mark.long) for x in (1, 2))])
def test_rows_that_start_or_end_within_a_vector(agrees, name, seed):
    rows, columns = [(8, 1021), (16, 2049), (12, 514), (40, 255)][seed]
    a, w = (torch.randn(x).bfloat16() for x in ((rows, columns), columns))
    agent = Chance(seed) if seed else "rule"
    agrees(RAGGED[name], a, w, torch.randint(columns, [rows]), agent=agent, reparse=True)


def test_odd_rows_still_move_in_vectors(agrees):
    (kernel,) = agrees(lambda a: a.softmax(1), torch.randn(8, 1021), agent="rule")
    load = "ld.global.v4" if kernel.overlaps else "ld.global.nc.v4"
    assert load in kernel.ptx and "st.global.v4" in kernel.ptx


@pytest.mark.parametrize("shape", [(128, 64), (3, 96, 40), (2, 24, 7, 20), (33, 16)], ids=str)
def test_a_transposing_map_is_one_kernel(agrees, shape):
    def function(a, b):
        total = a + b.transpose(0, -1)
        return total, total.exp(), a.mul_(total)

    assert (
        len(agrees(function, torch.randn(shape), torch.randn(shape).transpose(0, -1).contiguous()))
        == 1
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_row_in_steps_keeps_its_special_values(agrees, seed):
    class InSteps(Rule):
        def schedule(self, work, target):
            return Schedule(seed < 3, [1, 4, 8, 2][seed], 2, [1, 2, 1, 4][seed], 32)

    def function(a):
        return a.softmax(1), a.log_softmax(1), a.var(1), a.argmax(1), a.argmin(1)

    a = torch.randn(8, 1501).round()
    a[0, :1400], a[1], a[2, 700], a[3, [900, 1200]] = -torch.inf, -torch.inf, torch.inf, torch.nan
    a[4, 0], a[5] = 50, a[5] + 1e4
    agrees(function, a, agent=InSteps())


def test_a_shared_divisor_gives_eagers_quotients(place):
    special = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-42, 3e38, 1, 127])
    a, b = (torch.cat([special, torch.randn(n) * 9]).to(place) for n in (2039, 247))
    ours, eager = torch.compile(torch.div, backend="ptxgym")(a, b[:, None]), a / b[:, None]
    torch.testing.assert_close(ours, eager, rtol=0, atol=2e-45, equal_nan=True)
    assert torch.equal(ours.nan_to_num().signbit(), eager.nan_to_num().signbit())
