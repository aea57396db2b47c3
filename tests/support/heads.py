"""Seeded random cases of attention, each with its gradients.

`python -m support.heads FIRST LAST [DEVICE]` checks those seeds under random choices.
"""

import random
from unittest import mock

import torch
from torch.nn import functional

from ptxgym.compiler.graph.operators import masks as masking
from ptxgym.compiler.scheduling import sweeps as schedules
from ptxgym.compiler.scheduling.rule import Rule
from ptxgym.nn_ptx.backend import accuracy
from ptxgym.nn_ptx.backend.explaining import recording

from .layers import DTYPES, by_chance, check_seeds


class _Quick(Rule):
    """Small tiles, which the CPU device compiles soonest, in the staged loop."""

    def chains(self, chain):
        return True

    def sweep(self, form, target):
        return min(schedules.sweeps(form, target), key=lambda sweep: max(sweep.lines, 32))

    def tma_sweep(self, options, target):
        return None


class _QuickByTma(_Quick):
    def tma_sweep(self, options, target):
        sweeps = filter(None, options.seconds)
        return min(sweeps, key=lambda sweep: (not sweep.takes_twin, sweep.lines, -sweep.groups))


QUICK_AGENTS = {"tma": _QuickByTma, "staged": _Quick}


def case(seed):
    """A function, its inputs, and their description."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, heads, group = rng.choice(DTYPES), rng.choice([1, 2]), rng.choice([1, 1, 3])
    rows, keys = rng.choice([1, 5, 64, 70, 130]), rng.choice([3, 64, 100, 300])
    depth = rng.choice([8, 16, 20, 64, 80])
    width, kind = rng.choice([depth, depth, 24]), rng.choice(["", "causal", "bool", "added"])

    def operand(count, lines, size):
        x = torch.randn(2, lines, count, size).to(dtype).transpose(1, 2)
        return x.contiguous() if rng.random() < 0.5 else x

    inputs = [
        operand(heads * group, rows, depth),
        *(operand(heads, keys, x) for x in (depth, width)),
    ]
    inputs.append(operand(heads * group, rows, width))
    shape = rng.choice([(rows, keys), (2, 1, 1, keys), (1, heads * group, rows, keys)])
    masks = {"bool": torch.rand(shape) < 0.6, "added": torch.randn(shape).to(dtype)}
    settings = {"is_causal": kind == "causal", "scale": rng.choice([None, 0.3]), "enable_gqa": True}
    if keys == 3:  # With one key the queries' gradient is zero, which gives an error no scale.
        masks["bool"][..., :2] = True
    elif rng.random() < 0.5:  # a band, outside which whole tiles are masked
        distances = torch.arange(keys) - torch.arange(shape[-2])[:, None] - rng.randrange(keys)
        masks["bool"] &= distances.abs() < rng.choice([12, 50])

    def function(queries, keys, values, mask):
        return functional.scaled_dot_product_attention(queries, keys, values, mask, **settings)

    about = f"{dtype} {[tuple(x.shape) for x in inputs[:3]]} {kind}"
    return function, [*inputs, masks.get(kind)], about


def with_gradients(function):
    def both(queries, keys, values, gradient, mask):
        given = [x.detach().requires_grad_() for x in (queries, keys, values)]
        result = function(*given, mask)
        return result, *torch.autograd.grad(result, given, gradient)

    return both


def check(seed, place):
    function, inputs, _ = case(seed)
    compiled = by_chance(function, seed)
    inputs = [x if x is None else x.to(place) for x in inputs]
    packing = mock.patch.multiple(masking, _LEAST_PACKED=seed % 3 // 2 << 30, _LEAST_USES=0)
    units = schedules._units  # Even seeds get a GPU's units on the CPU device too.
    as_on_gpu = mock.patch.object(
        schedules, "_units", lambda x, y: units(x, y._replace(is_gpu=y.is_gpu or seed % 2 == 0))
    )
    with recording() as ran, packing, as_on_gpu:
        accuracy.check_call(with_gradients(function), with_gradients(compiled), inputs)
    return [kernel for program, _ in ran for kernel in program.kernels]


if __name__ == "__main__":
    check_seeds(check, case)
