"""The probabilities of the 784-256-128-10 network, against PyTorch in float32 and NumPy."""

from typing import Any

import numpy as np
import torch

from ...nn_ptx import MLP
from ...runtime.timing import HostEvent, Timer
from ..harness.racing import checked_error, open_beside_torch, poison, race
from ..harness.results import row
from ..mlp_infer import plot
from ..peers.torch_mlp import logits

__all__ = ["plot", "run"]

WIDTHS = (784, 256, 128, 10)
BATCHES = (1, 16, 64, 256, 1024, 65536)
_DETAILED = (1, 1024, 65536)  # These also meet the slower peers.


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    model = MLP.random(WIDTHS, 0, open_beside_torch(device_name), "he")
    batches = BATCHES if model.device.is_gpu else BATCHES[:-1]
    return model.device.name, [x for batch in batches for x in _batch(model, batch)]


def _in_torch(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    return logits(x, weights).softmax(1)


def _in_numpy(x: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    for index in range(0, len(weights), 2):
        x = (np.maximum(x, 0) if index else x) @ weights[index].T + weights[index + 1]
    x = np.exp(x - x.max(1, keepdims=True))
    return x / x.sum(1, keepdims=True)


def _batch(model: MLP, batch: int) -> list[dict[str, Any]]:
    device, case, arrays = model.device, f"batch-{batch}", list(model.state_dict().values())
    images = np.random.default_rng(batch).random((batch, WIDTHS[0]), np.float32)
    x, *weights = (torch.tensor(values, device=device.location) for values in (images, *arrays))
    exact, ours = _in_torch(x.double(), [w.double() for w in weights]), model.inference(x)
    poison(ours.out)
    ours()
    error = checked_error(case, ours.out, exact, 1e-5)

    def peer() -> torch.Tensor:
        return _in_torch(x, weights)

    times = race(device, {"ours": ours}, {"peer": peer})
    name = "PyTorch in a CUDA graph" if device.is_gpu else "eager PyTorch"
    rows = [row(case, times["ours"], name, times["peer"], error)]
    if batch not in _DETAILED:
        return rows
    wall_clock = Timer(HostEvent, samples=51 if batch <= 1024 else 3)
    copied = wall_clock.seconds(lambda: model.predict_proba(images))
    if device.is_gpu:
        events = Timer(device.record, warm_up=2, samples=51)
        eager = events.seconds(ours), "eager PyTorch", events.seconds(peer)
        theirs = wall_clock.seconds(
            lambda: _in_torch(torch.from_numpy(images).to(x.device), weights).cpu()
        )
        rows.append(row(f"{case}/eager", *eager, error))
        rows.append(row(f"{case}/copies", copied, "eager PyTorch, with copies", theirs, error))
    on_host = wall_clock.seconds(lambda: _in_numpy(images, arrays))
    return [*rows, row(f"{case}/numpy", copied, "NumPy on the host", on_host, error)]
