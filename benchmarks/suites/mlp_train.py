"""A training step of the 784-128-10 network, against PyTorch in float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...nn_ptx import MLP, Trainer
from ...nn_ptx.mnist import Examples, Recipe
from ...ptx_kernels.mlp.fused import why_not_fused
from ...runtime.timing import Timer
from ..harness.racing import open_beside_torch
from ..harness.results import row, within
from ..peers.torch_mlp import TorchTrainer

EXAMPLES, STEPS, CHECKED_STEPS = 60_000, 500, 3
_TOLERANCE = 1e-4


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device, recipe, rng = open_beside_torch(device_name), Recipe(), np.random.default_rng(0)
    examples = Examples(
        rng.integers(256, size=(EXAMPLES, 784), dtype=np.uint8), rng.integers(10, size=EXAMPLES)
    )
    order = rng.permutation(EXAMPLES)[: STEPS * recipe.batch_size]
    first = order[: CHECKED_STEPS * recipe.batch_size]
    start = MLP.random(recipe.layers, 0, device).state_dict()
    exact = TorchTrainer(
        start, examples, learning_rate=0.02, device=device.location, dtype=torch.float64
    )
    exact.run(first)
    expected = exact.state_dict()

    def seconds(work: Callable[[np.ndarray], object], repeats: int = 11) -> float:
        return Timer(device.record, samples=repeats).seconds(lambda: work(order)) / STEPS

    peer = TorchTrainer(start, examples, learning_rate=0.02, device=device.location)
    peers = {"eager PyTorch": seconds(peer.run, 3)}
    if device.is_gpu:
        peers = {"PyTorch in a CUDA graph": seconds(peer.graphed(len(order)))} | peers
    rows = []
    for form in ("fused", "two-kernel"):
        model = MLP(start, device)
        if form == "fused" and (
            not device.is_gpu or why_not_fused(device, model.shape, recipe.batch_size)
        ):
            continue
        trainer = Trainer(model, *examples, learning_rate=0.02, form=form)
        trainer.run(first)
        error = max(
            float(abs(x - expected[name]).max() / abs(expected[name]).max())
            for name, x in model.state_dict().items()
        )
        within(_TOLERANCE, f"the {form} form", error)
        ours = seconds(trainer.run, 11 if device.is_gpu else 3)
        for name, theirs in peers.items():
            rows.append(
                row(form if "graph" in name else f"{form}/eager", ours, name, theirs, error)
            )
    return device.name, rows
