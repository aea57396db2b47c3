"""Seeded random layers, with their gradients, under random tilings of the TMA loop.

`python -m support.tma_layers FIRST LAST [DEVICE]` checks those seeds.
"""

import random

import pytest
import torch
from torch.nn import functional

from ptxgym.compiler import Chance, Rule, Target
from ptxgym.nn_ptx.backend import accuracy, programs
from ptxgym.nn_ptx.backend.explaining import recording
from support.layers import convolving

from . import layers

DTYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float32]
SMALL_CARD = Target(90, 4, has_clusters=True, is_gpu=False)  # Each block takes several tiles.
ENDINGS = layers.ENDINGS | {
    "layer norm": lambda y: functional.layer_norm(y, y.shape[-1:]),
    "loss": lambda y: y.float().logsumexp(-1),
    "argmax": lambda y: y.float().round().max(-1)[0],
    "sum": lambda y: y.float().square().sum(),
    "residual": lambda y: (y + torch.ones_like(y).cumsum(0), y.float().sum(0)),
}


class OnTma(Rule):
    """Takes any tiling of the TMA loop."""

    def __init__(self, seed):
        self._chance = Chance(seed)
        self._random = random.Random(seed)

    def tiling(self, outcomes):
        own = [x for x in outcomes.tilings if x.unit == "tma"]
        if not own:
            return self._chance.tiling(outcomes)
        parts = self._random.choice([1, 1, own[-1].parts])
        return self._random.choice([x for x in own if x.parts == parts])


def convolution(rng, dtype):
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2])
    channels, filters = (rng.choice([8, 13, 16, 32, 64, 72]) for _ in range(2))
    taps = [rng.choice([1, 2, 3, 3][: 4 - 2 * (rank == 3)]) for _ in range(rank)]
    stride, dilation = ([rng.choice([1, 1, 1, 2, 2, 3]) for _ in taps] for _ in range(2))
    padding = [rng.randint(0, x // 2) for x in taps]
    if rng.random() < 0.1:  # as a vision transformer cuts its patches
        channels, groups, taps = 3, 1, [(12, 4, 3)[rank - 1]] * rank
        stride, dilation, padding = taps, [1] * rank, [0] * rank
    room = (40, 7, 4)[rank - 1]
    sizes = [(x - 1) * y + rng.randint(3, room) for x, y in zip(taps, dilation, strict=True)]
    sizes = [x * 3 for x in sizes] if channels == 3 else sizes
    transposed, is_last = rng.random() < 0.25, rng.random() < 0.7

    def laid_out(x):
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x

    x = laid_out(torch.randn(rng.randint(1, 3), groups * channels, *sizes).to(dtype))
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    function, (x, weight, bias), about = convolving(rng, x, filters, taps, transposed, settings)
    return function, [x, laid_out(weight), bias], about


def round_convolution(rng, dtype):
    """Whole tiles fill a line or a sample of its result, so an index there ignores a tile's row."""
    sizes = rng.choice([(64,), (192,), (3, 64), (2, 128), (8, 8), (8, 24), (2, 4, 16), (2, 2, 64)])
    groups, transposed = rng.choice([1, 1, 2]), rng.random() < 0.25
    x = torch.randn(rng.choice([1, 3, 3]), *sizes, groups * 16).to(dtype).movedim(-1, 1)
    taps = 2 if transposed else rng.choice([1, 3])
    steps = {"stride": 1 + transposed, "padding": (taps - 1) // 2, "dilation": 1}
    settings = {name: [step] * len(sizes) for name, step in steps.items()} | {"groups": groups}
    return convolving(rng, x, rng.choice([24, 64]), [taps] * len(sizes), transposed, settings)


def reductions_case(seed):
    """Sums, maxima and variances of a round convolution, each over some of its axes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layer, inputs, about = round_convolution(rng, torch.bfloat16)
    rank = inputs[0].ndim
    axes = [rng.sample(range(rank), rng.randint(1, rank - 1)) for _ in range(3)]

    def function(*given):
        y = layer(*given).float()
        return y.mean(list(range(2, rank))), y.sum(axes[0]), y.amax(axes[1]), y.var(axes[2], False)

    return function, inputs, f"{about} {inputs[0].shape} {axes}"


def gated(rng, dtype):
    m, n, k = rng.choice([70, 200]), rng.choice([40, 136]), rng.choice([64, 104])
    inputs = [torch.randn(m, k).to(dtype), *((torch.randn(n, k) / 8).to(dtype) for _ in "gu")]
    return lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T), inputs, "gated"


def pattern(like):
    """Small whole numbers, in the same layout."""
    counts = torch.ones_like(like, dtype=torch.int32).cumsum(-1).cumsum(1).cumsum(0)
    return torch.empty_like(like).copy_(counts * 5 % 7 - 3)


def case(seed):
    """A function, its inputs, and their description."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    make = rng.choice([convolution] * 5 + [layers.product] * 4 + [gated])
    layer, inputs, about = make(rng, rng.choice(DTYPES))
    name = rng.choice([*ENDINGS, *["gradients"] * 10])

    def function(*given):
        if name != "gradients":
            return ENDINGS[name](layer(*given))
        result, pull_back = torch.func.vjp(layer, *given)
        return pull_back(pattern(result))

    shapes = [(*x.shape, x.stride(-1)) for x in inputs[:2]]
    return function, inputs, f"{about} {inputs[0].dtype} {shapes} {name}"


def _in_tf32(site, x, operation):
    return "tf32" if x.type.name == "F32" else x.type.name.lower()


def check(seed, place, case=case, varies=False):
    """Odd seeds multiply float32 in TF32, on numbers that this holds exactly.

    If it `varies`, the first input's sizes are taken at run time, but for its channels.
    """
    function, inputs, description = case(seed)
    about = description.split()[0]
    torch.compiler.reset()
    options = {"strict": True, "agent": OnTma(seed)}
    ours = torch.compile(function, backend="ptxgym", options=options, dynamic=None)

    def compiled(x, *others):
        channels = 1 if "conv" in about else x.ndim - 1
        for dim in set(range(x.ndim)) - {channels} if varies else ():
            torch._dynamo.maybe_mark_dynamic(x, dim)
        return ours(x, *others)

    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with recording() as ran, exact, pytest.MonkeyPatch.context() as patch:
        if place == "cpu":
            patch.setattr(programs, "target_of", lambda _: SMALL_CARD)
        if seed % 2 and about != "gated":
            patch.setattr("ptxgym.nn_ptx.backend.operations.matmuls._precision", _in_tf32)
            inputs = [x.copy_((x * 16).round() / 16) for x in inputs]
        accuracy.check_call(function, compiled, [layers.moved(x, place) for x in inputs])
    return [kernel for program, _ in ran for kernel in program.kernels]


if __name__ == "__main__":
    layers.check_seeds(check, case)
