"""Seeded random graphs: a kind of kernel, whose result goes through views, placements and writes.

`python -m support.placements FIRST LAST [DEVICE]` checks those seeds. Consecutive seeds go through
every pair of a kernel and a first use. Odd ones replay CUDA graphs.
"""

import math
import random

import torch
from torch.nn import functional

from ptxgym.nn_ptx.backend import accuracy
from ptxgym.nn_ptx.backend.explaining import recording

from . import layers
from .agents import Plausible

# On both sides of an unrolled sum, a warp, the least product, and each height and width of a tile.
SIZES = [1, 2, 3, 9, 10, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 256, 264]
LONG = [1000, 4096, 4097, 16400, 40000]  # rows in registers, in steps, and in parts
BATCHES = [1, 1, 2, 3]


def _random(rng, dtype, *shape):
    """Dense, transposed, or within a larger storage at any alignment."""
    way = rng.randrange(8)
    if way == 0 and len(shape) > 1:
        return torch.randn(*shape[:-2], shape[-1], shape[-2]).to(dtype).mT
    if way == 1 and shape:
        start = rng.choice([1, 8])
        return torch.randn(*shape[:-1], shape[-1] + start).to(dtype)[..., start:]
    return torch.randn(shape).to(dtype)


def _rows(rng, dtype):
    if rng.random() < 0.25:
        return _random(rng, dtype, rng.choice(BATCHES), rng.choice([1, 3]), rng.choice(LONG))
    return _random(rng, dtype, rng.choice(BATCHES), *rng.choices(SIZES, k=2))


def _of_rows(function):
    def make(rng, dtype):
        axis = rng.choice([1, 2, 2])
        return lambda x: function(x, axis), [_rows(rng, dtype)]

    return make


def _indexed(function):
    def make(rng, dtype):
        x, axis = (
            _random(rng, dtype, rng.choice(BATCHES), *rng.choices(SIZES, k=2)),
            rng.choice([1, 2]),
        )
        return lambda x, at: function(x, axis, at), [
            x,
            torch.randint(x.shape[axis], [x.shape[axis]]),
        ]

    return make


def _matmul(batched):
    def make(rng, dtype):
        batch = [rng.choice(BATCHES)] * batched
        m, n, k = rng.choices(SIZES if rng.random() < 0.25 else SIZES[5:], k=3)
        b = _random(rng, dtype, *batch, k, n) / math.sqrt(k)
        return torch.matmul, [_random(rng, dtype, *batch, m, k), b]

    return make


def _linear(rng, dtype):
    m, n, k = rng.choices([32, 48, 64, 128, 136, 256], k=3)
    x, weight = torch.randn(rng.choice(BATCHES), m, k), torch.randn(n, k) / math.sqrt(k)
    return lambda *x: functional.linear(*x).tanh(), [y.to(dtype) for y in (x, weight, weight[:, 0])]


def _convolution(rng, dtype):
    function, (x, *rest), _ = layers.convolution(rng, dtype)
    return function, [x[: rng.choice(BATCHES)], *rest]


def _depthwise(rng, dtype):
    x, weight = (_random(rng, dtype, *x) for x in [(rng.choice(BATCHES), 6, 17, 20), (6, 1, 3, 3)])
    return lambda *x: functional.conv2d(*x, padding=1, groups=6), [x, weight]


def _attention(rng, dtype):
    batch, depth, causal = rng.choice(BATCHES), rng.choice([16, 40, 64]), rng.random() < 0.5
    rows, keys = rng.choice([1, 33, 64, 65]), rng.choice([33, 64, 300])
    inputs = [torch.randn(batch, 2, n, depth).to(dtype) for n in (rows, keys, keys)]
    return lambda *x: functional.scaled_dot_product_attention(*x, is_causal=causal), inputs


KERNELS = {
    "map": _of_rows(lambda x, _: x.sin() * 2),
    "sum": _of_rows(lambda x, axis: x.mean(axis, keepdim=True)),
    "softmax": _of_rows(torch.softmax),
    "norm": _of_rows(lambda x, axis: functional.layer_norm(x, x.shape[axis:])),
    "scan": _of_rows(lambda x, axis: x.float().cumsum(axis).to(x.dtype)),
    "top": _of_rows(lambda x, axis: x.detach().topk(min(2, x.shape[axis]), axis).values),
    "pool": _of_rows(lambda x, _: functional.max_pool2d(x, 3, 2, 1)),
    "gather": _indexed(torch.index_select),
    "scatter": _indexed(lambda x, axis, at: x.index_add(axis, at, x)),
    "matmul": _matmul(False),
    "bmm": _matmul(True),
    "linear": _linear,
    "convolution": _convolution,
    "depthwise": _depthwise,
    "attention": _attention,
}


def _uses(rng, y):
    """Each takes the value and, if a shape comes with it, a further input of that shape."""
    axis, other = rng.randrange(y.ndim), rng.randrange(y.ndim)
    size, more = y.shape[axis], rng.choice([1, 2, 8, 48, y.shape[axis]])
    more = min(more, 1 + 200_000 * size // y.numel())
    start, before, step = rng.randrange(size), rng.choice([0, 0, more]), rng.choice([2, 3])
    kept, shuffled = rng.randint(1, size), rng.sample(y.shape, y.ndim)
    pads = [rng.choice([0, 0, 0, 1, 8]) for _ in range(2 * min(y.ndim, 3))]

    def resized(length):
        return (*y.shape[:axis], length, *y.shape[axis + 1 :])

    def at(y):
        return torch.arange(size, device=y.device).flip(0) + before

    def written(change):
        def use(y, buffer):
            change(y, buffer)
            return buffer * 2

        return use

    def cleared(y):
        y = y.clone()
        y.narrow(axis, start, size - start).mul_(0.5)
        y.select(other, 0).fill_(3)
        return y

    def every_other(y, buffer):
        buffer.movedim(axis, 0)[::step] = y.movedim(axis, 0)

    longer = resized(size + more)
    return {
        "cat": (lambda y, z: torch.cat([y, z], axis), resized(more)),
        "cat after": (lambda y, z: torch.cat([z, y, z], axis), resized(more)),
        "cat twice": (lambda y: torch.cat([y, y.relu()], axis), None),
        "stack": (lambda y, z: torch.stack([y, z], axis), y.shape),
        "pad": (lambda y: functional.pad(y, pads, value=0.5), None),
        "pad and crop": (lambda y: functional.pad(y.movedim(axis, -1), (0, more))[:kept], None),
        "head": (lambda y: y.narrow(axis, 0, kept), None),
        "tail": (lambda y: y.narrow(axis, start, size - start), None),
        "step": (lambda y: y.movedim(axis, 0)[::step].movedim(0, axis), None),
        "select": (lambda y: y.select(axis, start).unsqueeze(0), None),
        "transpose": (lambda y: y.transpose(axis, other).contiguous(), None),
        "reshape": (lambda y: y.reshape(shuffled).transpose(0, -1), None),
        "expand": (lambda y, z: y.unsqueeze(axis) + z, (*y.shape[:axis], 2, *y.shape[axis:])),
        "repeat": (lambda y: y.repeat([1 + (n == axis) for n in range(y.ndim)]), None),
        "interleave": (lambda y: y.repeat_interleave(2, axis), None),
        "flip": (lambda y: y.flip(axis) + y.roll(start, axis), None),
        "unfold": (lambda y: y.unfold(axis, min(size, 3), step).sum(-1), None),
        "diagonal": (lambda y: y.unsqueeze(0).diagonal(0, -1, -2), None),
        "triangle": (lambda y: y.unsqueeze(0).tril(start).squeeze(0), None),
        "split": (lambda y: sum(x.sum(axis, keepdim=True) for x in y.chunk(2, axis)), None),
        "change": (cleared, None),
        "assign": (written(lambda y, z: z.narrow(axis, before, size).copy_(y)), longer),
        "assign steps": (written(every_other), resized(size * step)),
        "assign one": (written(lambda y, z: z[before % 2].copy_(y)), (2, *y.shape)),
        "add into": (written(lambda y, z: z.narrow(axis, before, size).add_(y)), longer),
        "copy rows": (written(lambda y, z: z.index_copy_(axis, at(y), y)), longer),
        "overwrite": (written(lambda y, z: z.copy_(torch.where(z > 0, y, z.flip(axis)))), y.shape),
    }


USES = list(_uses(random.Random(0), torch.empty(1)))
ENDS = {
    "none": lambda y: y,
    "map": lambda y: y * 2 + 1,
    "total": lambda y: y.square().mean(0),
    "last total": lambda y: y.amax(-1),
    "variance": lambda y: (y.to(torch.promote_types(y.dtype, torch.float32)) + 3).var(correction=0),
    "softmax": lambda y: y.softmax(-1),
}
PAIRS = len(KERNELS) * len(USES)


def _differentiated(function):
    def both(*inputs):
        wanted = [x.requires_grad_() for x in inputs[:2] if x.is_floating_point()]
        results = function(*inputs)
        weights = (torch.arange(results[0].numel()) % 5 - 1.5).to(results[0]).view(results[0].shape)
        gradients = torch.autograd.grad(results[0], wanted, weights, materialize_grads=True)
        return results, gradients

    return both


def case(seed):
    """A function, its inputs, their description, and whether to take gradients."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, kind = rng.choice(layers.DTYPES), list(KERNELS)[seed % len(KERNELS)]
    kernel, inputs = KERNELS[kind](rng, dtype)
    names = [USES[seed // len(KERNELS) % len(USES)], *rng.choices(USES, k=rng.choice([0, 0, 1, 2]))]
    y, steps, own = kernel(*inputs), [], len(inputs)
    for name in names:
        use, shape = _uses(rng, y)[name]
        further = [] if shape is None else [_random(rng, dtype, *shape)]
        steps.append((use, slice(len(inputs), len(inputs) + len(further))))
        y, inputs = use(y, *(x.clone() for x in further)), inputs + further
    end, shows_first = rng.choice([*ENDS, "none", "none"]), rng.random() < 0.2

    def function(*given):
        y = first = kernel(*given[:own])
        for use, further in steps:
            y = use(y, *given[further])
        return (ENDS[end](y), first) if shows_first else (ENDS[end](y),)

    writes = set(names) & set(USES[USES.index("assign") :])
    trains = rng.random() < 0.3 and not writes and kind != "top" and end != "last total"
    about = f"{kind} {dtype} {[tuple(x.shape) for x in inputs]} {names} {end}"
    return function, inputs, about + " with gradients" * trains, trains


def check(seed, place):
    function, inputs, _, trains = case(seed)
    agent = random.Random(f"agent {seed}").choice(["search", "rule", "ppo", *[Plausible(seed)] * 2])
    options = {"strict": True, "agent": agent, "graphs": bool(seed % 2)}
    is_dynamic = seed % 5 == 3  # Then most arrays are padded to their buckets.
    torch.compiler.reset()
    compiled = torch.compile(
        function, backend="ptxgym", options=options, fullgraph=True, dynamic=is_dynamic
    )
    wrapped = _differentiated if trains else lambda x: x
    agrees = accuracy.CallCheck(wrapped(function), [layers.moved(x, place) for x in inputs])
    with recording() as ran:
        for _ in range(4 if seed % 2 and place != "cpu" else 1):  # to record and to replay
            agrees(wrapped(compiled))
    return [kernel for program, _ in ran for kernel in program.kernels]


if __name__ == "__main__":
    layers.check_seeds(check, case)
