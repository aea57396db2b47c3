"""Trains the perceptron in PyTorch, for weights that ours did not make."""

import contextlib
import os
from collections.abc import Callable

import numpy as np

from ..agents.common.torch_tools import one_thread
from ..nn_ptx import MLP, DivergedError
from ..nn_ptx.mnist import DataSet, Point, Recipe, Training, follow_and_save
from ..nn_ptx.trainer import check_examples
from ..ptx_kernels.mlp.shape import check_step
from ..runtime import Device
from .harness.racing import open_beside_torch
from .peers.torch_mlp import TorchTrainer

_WORTH_THREADS = 1 << 26  # multiply-adds in a step's forward pass


class _Learner:
    """Copies the weights into `model` after each stretch of batches that stayed finite."""

    def __init__(self, data: DataSet, recipe: Recipe, device: Device) -> None:
        self.model, self.batches = MLP.random(recipe.layers, recipe.seed, device, recipe.init), 0
        for examples in data:
            check_examples(*examples, recipe.layers)
        check_step(recipe.loss, recipe.learning_rate)
        self.peer = TorchTrainer(
            self.model.state_dict(),
            data.train,
            batch_size=recipe.batch_size,
            learning_rate=recipe.learning_rate,
            loss=recipe.loss,
            device=device.location,
        )

    def run(self, order: np.ndarray) -> np.ndarray:
        losses = self.peer.run(order)
        weights = np.concatenate([x.ravel() for x in self.peer.state_dict().values()])
        if not (np.isfinite(losses).all() and np.isfinite(weights).all()):
            raise DivergedError(
                f"the loss turned NaN within {len(losses)} batches after batch {self.batches}: "
                "lower the learning rate"
            )
        self.model.parameters.write(weights)
        self.batches += len(losses)
        return losses


def train_in_torch(
    data: DataSet,
    recipe: Recipe,
    *,
    device: str | Device = "auto",
    out: str | os.PathLike[str] | None = None,
    on_point: Callable[[Point], None] = lambda _: None,
) -> Training:
    """As `nn_ptx.mnist.train`, with every step and the test accuracy computed by PyTorch."""
    learner = _Learner(data, recipe, open_beside_torch(device))
    accuracy = learner.peer.accuracy_of(data.test)
    # On a busy machine a small step's threads would mostly wait for each other.
    small = learner.model.shape.parameters * recipe.batch_size < _WORTH_THREADS
    with one_thread() if small else contextlib.nullcontext():
        history = follow_and_save(recipe, len(data.train.labels), learner, accuracy, out, on_point)
    return Training(learner.model, "PyTorch", history)
