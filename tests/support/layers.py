"""Seeded random products and convolutions, each with a random ending.

`python -m support.layers FIRST LAST [DEVICE]` checks those seeds under random tilings.
"""

import functools
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.nn import functional

from ptxgym.compiler import Chance
from ptxgym.compiler.executable import loading
from ptxgym.nn_ptx.backend import accuracy, trees
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.runtime import open_device
from ptxgym.runtime.device import usable_cores

from . import poison

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64]


def _pooled(name, size):
    def pool(y):
        fits = y.ndim > 2 and min(y.shape[2:]) >= size
        wide = y.float() if y.ndim == 5 and y.dtype.itemsize == 2 else y  # as eager needs on a CPU
        return getattr(functional, f"{name}_pool{y.ndim - 2}d")(wide, size) if fits else y

    return pool


def _others(y):
    return [0, *range(2, y.ndim)]


ENDINGS = {
    "none": lambda y: y,
    "gelu": lambda y: functional.gelu(y) * 2,
    "both": lambda y: (y, y.relu()),
    "sign": lambda y: y.transpose(1, -1).contiguous() * 3,
    "softmax": lambda y: (y / 8).softmax(1),
    "last softmax": lambda y: (y / 8).softmax(-1),
    "minimum": lambda y: y.amin(1),
    "mean": lambda y: y.relu().mean(_others(y)),
    "total": lambda y: y.abs().sum(-1),
    "variance": lambda y: (y + 30).var(_others(y), correction=0),
    "batch norm": lambda y: functional.batch_norm(y, None, None, training=True).relu(),
    "group norm": lambda y: functional.group_norm(y, 2 - y.shape[1] % 2),
    "max pool": lambda y: _pooled("max", 2)(y.relu()) + 1,
    "average pool": _pooled("avg", 4),
    "odd pool": _pooled("max", 3),
    "slice": lambda y: y[:, 1:, ..., :-1] * 2 if y.ndim > 2 else y[1:] * 2,
}


def convolution(rng, dtype):
    rank, groups, transposed = (
        rng.choice([1, 2, 2, 3]),
        rng.choice([1, 1, 1, 2, 3]),
        rng.random() < 0.4,
    )
    channels, filters = rng.choice([1, 3, 4, 8, 13, 24]), rng.choice([3, 8, 10, 16, 40])
    taps = [rng.choice([1, 2, 3, 3, 4][: 5 - (rank == 3)]) for _ in range(rank)]
    stride, dilation = ([rng.choice([1, 1, 1, 2, 3]) for _ in taps] for _ in range(2))
    padding = [rng.randint(0, x // 2) for x in taps]
    sizes = [
        (x - 1) * y + rng.randint(4, (90, 16, 6)[rank - 1])
        for x, y in zip(taps, dilation, strict=True)
    ]
    x = torch.randn(rng.randint(2, 3), groups * channels, *sizes).to(dtype)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.35 else x
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return convolving(rng, x, filters, taps, transposed, settings)


def convolving(rng, x, filters, taps, transposed, settings):
    """The function, its inputs and its description. It draws the weight and the bias."""
    groups, channels = settings["groups"], x.shape[1] // settings["groups"]
    pair = (groups * channels, filters) if transposed else (groups * filters, channels)
    weight = (torch.randn(*pair, *taps) / channels**0.5).to(x.dtype)
    if transposed:
        settings = settings | {"output_padding": [rng.randrange(n) for n in settings["stride"]]}
    function = getattr(functional, f"conv{'_transpose' * transposed}{len(taps)}d")
    inputs = [x, weight, torch.randn(groups * filters).to(x.dtype)]
    return lambda *given: function(*given, **settings), inputs, f"{function.__name__} {settings}"


def product(rng, dtype):
    m, n, k = (rng.choice([5, 8, 33, 64, 72, 136, 200]) for _ in range(3))
    batch = [rng.randint(2, 3)] * (rng.random() < 0.4)

    def matrix(*shape):
        way = rng.randrange(4)
        x = torch.randn(*shape[:-2], *shape[-2:][:: -1 if way == 1 else 1]).to(dtype)
        x = x.mT if way == 1 else x
        return functional.pad(x, (8, 8))[..., 8:-8] if way == 2 else x

    inputs = [matrix(*batch, m, k), matrix(*batch * rng.randrange(2), k, n) / k**0.5]
    return lambda a, b, c: a @ b + c, [*inputs, torch.randn(n).to(dtype)], "product"


def case(seed):
    """A function, its inputs, and their description."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layer, inputs, about = (convolution if seed % 3 else product)(rng, rng.choice(DTYPES))
    name, scaled = rng.choice(list(ENDINGS)), rng.random() < 0.25

    def function(x, *rest):
        return ENDINGS[name](layer(x.relu() * 2 if scaled else x, *rest))

    shapes = [(*x.shape, x.stride(-1)) for x in inputs[:2]]
    return function, inputs, f"{about} {inputs[0].dtype} {shapes} {name}"


def by_chance(function, seed):
    torch.compiler.reset()
    options = {"strict": True, "agent": Chance(seed)}
    return torch.compile(function, backend="ptxgym", options=options, fullgraph=True, dynamic=False)


def check(seed, place):
    function, inputs, _ = case(seed)
    compiled = by_chance(function, seed)
    with recording() as ran, torch.backends.cudnn.flags(enabled=True, allow_tf32=seed % 2 == 0):
        accuracy.check_call(function, compiled, [x.to(place) for x in inputs])
    return [kernel for program, _ in ran for kernel in program.kernels]


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def moved(x, place):
    """With its gaps and its offset, which `to` would drop."""
    return trees.whole_storage(x).to(place).as_strided(x.shape, x.stride(), x.storage_offset())


def prepare_process():
    """As the tests' fixtures do."""
    checking = open_device("cpu", check=True, time_limit=60)
    loading.shared_device = lambda _: checking
    poison.poison_allocations(pytest.MonkeyPatch())
    torch.set_num_threads(1)


def _fault(check, case, place, seed):
    try:
        check(seed, place)
    except Exception as error:
        return f"{seed} {case(seed)[2]} {type(error).__name__}: {str(error)[:300]}"
    return ""


def check_seeds(check, case):
    """Those on the command line, on all cores."""
    seeds, (place,) = range(*map(int, sys.argv[1:3])), sys.argv[3:] or ["cpu"]
    context, failures = multiprocessing.get_context("spawn"), 0
    with ProcessPoolExecutor(usable_cores(), context, prepare_process) as pool:
        for fault in filter(None, pool.map(functools.partial(_fault, check, case, place), seeds)):
            failures += 1
            print(fault, flush=True)
    print(f"{len(seeds) - failures:,} of {len(seeds):,} are right")
    sys.exit(bool(failures))


if __name__ == "__main__":
    check_seeds(check, case)
