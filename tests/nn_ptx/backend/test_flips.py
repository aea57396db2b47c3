"""Arrays that are read in reverse."""

import re

import pytest
import torch


@pytest.mark.parametrize(
    ("function", "shape", "launches"),
    [
        (lambda x: x.flip(1).cumsum(1).flip(1), (9, 70), 1),
        (lambda x: x.flip(1).cumsum(1).flip(1) * x, (40, 512), 1),
        (lambda x: x.flip(0).cumsum(0).flip(0).relu(), (33, 64), 1),
        (lambda x: x.cumsum(1).flip(0), (9, 70), 2),
        (lambda x: (lambda y: y + y.flip(1))(x.cumsum(1)), (9, 70), 2),
    ],
)
def test_a_suffix_sum_is_one_kernel(agrees, function, shape, launches):
    assert len(agrees(function, torch.randn(shape))) == launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("start", "stop"), [(0, 256), (16, 240), (1, 256), (0, 255), (3, 131)])
def test_a_flip_moves_whole_vectors_if_they_are_aligned(agrees, dtype, start, stop):
    x = (torch.randn(2100, 256) * 30).to(dtype)
    ways = (lambda x: x[:, start:stop].flip(1) + 1), (lambda x: x[:, start:stop] + 1)
    flipped, plain = (re.findall(r"ld\.global\S*", agrees(f, x, agent="rule")[0].ptx) for f in ways)
    assert flipped == plain or start % 16 or stop % 16
