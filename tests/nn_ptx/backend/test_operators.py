"""A seeded slice of PyTorch's own operator samples. `make test-operators` runs them all."""

import random

import pytest
import torch

from support import operators


@pytest.mark.parametrize(
    ("dtype", "backward", "count"),
    [(torch.float32, False, 40), (torch.float32, True, 12), (torch.float16, False, 12)],
    ids=str,
)
def test_no_entry_is_wrong_and_many_are_strict(place, dtype, backward, count):
    names = random.Random(f"{dtype}{backward}").sample(sorted(operators.entries()), count)
    found = {x: operators.outcome(x, dtype, place, 1, backward) for x in names}
    assert {x: cause for x, (kind, cause) in found.items() if kind == operators.WRONG} == {}
    assert 3 * [kind for kind, _ in found.values()].count(operators.STRICT) >= count
