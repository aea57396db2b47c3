"""What the agents that learn need of PyTorch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def one_thread() -> Iterator[None]:
    """A small network gains nothing from more, and its sums then come out the same anywhere."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def training_arrays(
    weights: Iterable[tuple[str, torch.Tensor]], optimizer: torch.optim.Optimizer
) -> dict[str, np.ndarray]:
    arrays = {f"policy/{name}": x.detach().numpy() for name, x in weights}
    for index, moments in optimizer.state_dict()["state"].items():
        arrays |= {f"optimizer/{index}/{name}": x.numpy() for name, x in moments.items()}
    return arrays


def training_state(
    arrays: dict[str, np.ndarray], optimizer: torch.optim.Optimizer
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The state dicts of the policy and the optimiser, from what `training_arrays` gave."""
    weights, state = {}, optimizer.state_dict()
    for key, array in arrays.items():
        part, *names = key.split("/")
        if part == "policy":
            weights[names[0]] = torch.tensor(array)
        elif part == "optimizer":
            state["state"].setdefault(int(names[0]), {})[names[1]] = torch.tensor(array)
    return weights, state
