"""Cases of attention that a seed draws, so that no tuning has seen them."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_WIDTHS = 32, 40, 48, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256
_SHORTEST, _LONGEST = 50, 16384
_MOST_MULTIPLICATIONS, _MOST_ELEMENTS = 1 << 38, 1 << 26  # of a forward pass, and of the queries


class _Case(NamedTuple):
    batch: int
    heads: int
    group: int  # the heads that share their keys
    queries: int
    keys: int
    width: int
    is_causal: bool

    def __str__(self) -> str:
        sizes = f"{self.batch}x{self.heads}x{self.queries}x{self.keys}x{self.width}"
        group = f"-by-{self.group}" if self.group > 1 else ""
        return f"attention-{sizes}{group}{'-causal' if self.is_causal else ''}"

    def make(self) -> tuple[Any, ...]:
        """The function, and then its inputs."""
        shapes = [(self.batch, self.heads, self.queries, self.width)]
        shapes += [(self.batch, self.heads // self.group, self.keys, self.width)] * 2
        options = {"is_causal": self.is_causal, "enable_gqa": self.group > 1}
        function = functools.partial(functional.scaled_dot_product_attention, **options)
        return function, *(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)


def _drawn(rng: random.Random) -> _Case:
    def length() -> int:
        size = round(math.exp(rng.uniform(math.log(_SHORTEST), math.log(_LONGEST))))
        return 1 << round(math.log2(size)) if rng.random() < 0.4 else size

    queries = length()
    keys = length() if rng.random() < 0.3 else queries
    group = rng.choice([1, 1, 1, 1, 2, 3, 4, 7, 8])
    heads, width = group * rng.choice([2, 4, 8] if group > 2 else [8, 12, 16]), rng.choice(_WIDTHS)
    tokens = rng.choice([4096, 8192, 16384, 32768])
    each = heads * queries * width
    batch = min(tokens // max(queries, keys), _MOST_ELEMENTS // each)
    batch = min(batch, _MOST_MULTIPLICATIONS // (2 * each * keys))
    is_causal = queries == keys and rng.random() < 0.5
    return _Case(max(batch, 1), heads, group, queries, keys, width, is_causal)


def drawn_cases(seed: int, count: int = 40) -> dict[str, Callable[[], tuple[Any, ...]]]:
    """Every second name ends in +, which asks for the backward pass too."""
    rng = random.Random(seed)
    cases = {}
    while len(cases) < count:
        case = _drawn(rng)
        cases[f"{case}{'+' if len(cases) % 2 else ''}"] = case.make
    return cases
