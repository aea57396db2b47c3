"""A seeded slice of PyTorch's own operator samples. `make test-operators` runs them all."""

import random

import pytest
import torch

from support import operators


@pytest.mark.parametrize(
    ("dtype", "backward", "count"),
    [
        (torch.float32, False, 10),
        (torch.float32, True, 12),
        pytest.param(torch.float16, False, 12, marks=pytest.mark.long),
        pytest.param(torch.float32, False, 80, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_pinned_entries_are_right_and_strict(place, dtype, backward, count):
    names = random.Random(f"{dtype}{backward}").sample(operators.pinned(), count)
    expected = (operators.STRICT, operators.UNTAKEN)
    outcomes = {x: operators.outcome(x, dtype, place, 1, backward) for x in names}
    assert {x: outcome for x, outcome in outcomes.items() if outcome[0] not in expected} == {}


def test_entries_that_are_left_to_pytorch_are_right(place):
    names = random.Random(0).sample(sorted(operators.entries().keys() - operators.pinned()), 8)
    outcomes = {x: operators.outcome(x, torch.float32, place, 1) for x in names}
    assert {x: cause for x, (kind, cause) in outcomes.items() if kind == operators.WRONG} == {}
