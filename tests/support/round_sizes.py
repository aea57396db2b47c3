"""Seeded random views and reductions around a matmul, at sizes that whole tiles fill.

There an index can ignore a tile's row, or jump from tile to tile, and so pass for a simpler one.
`python -m support.round_sizes FIRST LAST [DEVICE]` checks those seeds.
"""

import functools
import random

import torch
from torch.nn import functional

from . import layers, tma_layers


class _Draws:
    """The same choices in each call. The first call makes the inputs that later calls are given."""

    def __init__(self, seed, given=None):
        self.rng, self.given, self.made, self.names = random.Random(seed), given, [], []
        self.dtype = self.rng.choice([torch.bfloat16] * 3 + [torch.float32])

    def dense(self, *shape):
        """Eighths, which every type holds exactly."""
        own = self.given[len(self.made)] if self.given else torch.randint(-8, 9, shape) / 8
        self.made.append(own.to(self.dtype))
        return self.made[-1]

    def array(self, *shape):
        """A view of an input, or a map that only moves one."""
        axis, grown = self.rng.randrange(len(shape)), list(shape)
        size = shape[axis]
        way = self.pick("dense dense sliced permuted repeated padded joined flipped broadcast")
        if way == "sliced":
            grown[axis] *= 2
            return self.dense(*grown).narrow(axis, self.rng.choice([0, size // 2, size]), size)
        if way == "permuted":
            order = self.rng.sample(range(len(shape)), len(shape))
            back = [order.index(x) for x in range(len(shape))]
            return self.dense(*(shape[x] for x in order)).permute(back)
        if way == "broadcast":
            grown[axis] = 1
            return self.dense(*grown).expand(shape)
        if way == "dense" or size % 2:
            return self.dense(*shape)
        if way == "flipped":
            return self.dense(*shape).flip(axis)
        grown[axis] //= 2
        half = self.dense(*grown)
        others = {"repeated": half, "padded": torch.zeros_like(half)}
        return torch.cat([half, others[way] if way in others else self.dense(*grown)], axis)

    def pick(self, names):
        self.names.append(self.rng.choice(names.split()))
        return self.names[-1]


def _product(draws):
    """Its axes are samples, places, heads and a head's channels."""
    rng = draws.rng
    samples, places = rng.choice([(1, 256), (2, 128), (4, 64), (8, 16), (3, 64), (2, 192)])
    heads, channels = rng.choice([(1, 128), (2, 64), (4, 32), (2, 128), (8, 8), (3, 64)])
    way, x = draws.pick("linear linear batched convolution"), draws.array(samples, places, 2, 32)
    if way == "convolution":
        taps = rng.choice([1, 3])
        images = x.reshape(samples, places // 8, 8, 64).permute(0, 3, 1, 2)
        images = images.contiguous() if rng.random() < 0.4 else images
        weight = draws.dense(heads * channels, 64, taps, taps)
        y = functional.conv2d(images, weight, padding=taps // 2).permute(0, 2, 3, 1)
    else:
        y = x.flatten(2) @ draws.array(*[samples] * (way == "batched"), 64, heads * channels)
    return y.reshape(samples, places, heads, channels) / 8


def _step(draws, y):
    rng = draws.rng
    axis = rng.choice([axis for axis, size in enumerate(y.shape) if size > 1] or [0])
    axes, half = rng.sample(range(4), rng.randint(1, 3)), y.shape[axis] // 2
    way = draws.pick("add add mul permute slice gate join roll write sum max norm softmax pool")
    if way in ("add", "mul"):
        return getattr(y, way)(draws.array(*y.shape))
    if way == "permute":
        return y.permute(rng.sample(range(4), 4)).contiguous()
    if way == "join":
        return torch.cat(rng.sample([y, draws.array(*y.shape)], 2), axis)
    if way == "write":
        return draws.dense(*torch.cat([y, y], axis).shape).slice_scatter(y, axis, 0, y.shape[axis])
    if way in ("sum", "max"):
        return y.mean(axes, True) if way == "sum" else y.amax(axes, True)
    if way == "norm":
        return (y - y.mean(axes, True)) * (y.var(axes, False, True) + 1).rsqrt()
    if way == "softmax" or not half or y.shape[axis] % 2:
        return y.softmax(axis)
    first, second = y.chunk(2, axis)
    if way == "pool":
        return y.unflatten(axis, (half, 2)).sum(axis + 1)
    if way == "roll":
        return torch.cat([-second, first], axis) + y
    return second * 2 if way == "slice" else first * second


def _chain(draws):
    """Some of the results on the way are returned too."""
    y, kept = _product(draws), []
    for _ in range(draws.rng.randint(1, 3)):
        kept += [y] * (draws.rng.random() < 0.25)
        y = _step(draws, y)
    return y, *kept


def case(seed):
    """A function, its inputs, and their description."""
    torch.manual_seed(seed)
    _chain(draws := _Draws(seed))
    # Odd seeds multiply in TF32, which does not hold a gradient exactly.
    inputs, has_gradients = draws.made, seed % 6 == 0 and "max" not in draws.names

    def function(*given):
        if not has_gradients:
            return _chain(_Draws(seed, given))
        results, pull_back = torch.func.vjp(lambda *x: _chain(_Draws(seed, x)), *given)
        return pull_back(tuple(map(tma_layers.pattern, results)))

    about = f"round {draws.dtype} {' '.join(draws.names)}{' gradients' * has_gradients}"
    return torch.fx.experimental.proxy_tensor.make_fx(function)(*inputs), inputs, about


check = functools.partial(tma_layers.check, case=case)

if __name__ == "__main__":
    layers.check_seeds(check, case)
