"""Epochs of training, with the test accuracy along the way."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ...files import path_for_unfinished
from ...runtime import Device
from ..mlp import MLP
from ..trainer import DivergedError, Trainer, check_examples
from ..weights import check_weights_path
from .data import DataSet

EVALUATE_EVERY = 100  # batches


@dataclass(frozen=True)
class Recipe:
    """The network and the settings of a training."""

    layers: tuple[int, ...] = (784, 128, 10)
    loss: str = "cross-entropy"
    """or mse"""
    learning_rate: float = 0.15
    init: str = "he"
    """or pytorch, for the narrower first weights of its `Linear`"""
    batch_size: int = 64
    epochs: int = 15
    """the examples are shuffled afresh for each"""
    seed: int = 0
    """fixes the first weights and the shuffling"""
    target_accuracy: float | None = None
    """stop at the first evaluation that reaches this share, from 0 to 1"""
    max_batches: int | None = None
    form: str = "auto"
    """or fused, or two-kernel"""

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 1), ("max_batches", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise ValueError(
                    f"{name} must be a whole number of at least {least}, not {value!r}"
                )
        if self.target_accuracy is not None and not 0 < self.target_accuracy <= 1:
            raise ValueError(f"target_accuracy is a share such as 0.97, not {self.target_accuracy}")

    def trainer(self, data: DataSet, device: str | Device) -> Trainer:
        model = MLP.random(self.layers, self.seed, device, self.init)
        check_examples(*data.test, model.shape.widths)
        options = {
            name: getattr(self, name) for name in ("batch_size", "learning_rate", "loss", "form")
        }
        return Trainer(model, *data.train, **options)


class Point(NamedTuple):
    """A training's loss and accuracy at one moment."""

    batches: int
    epochs: float
    seconds: float  # of training, without the evaluations
    loss: float  # the mean since the last point
    test_accuracy: float


def follow(
    recipe: Recipe,
    examples: int,
    run: Callable[[np.ndarray], np.ndarray],
    accuracy: Callable[[], float],
    often: bool,
) -> Iterator[Point]:
    """Feeds a recipe's batches to any learner, and evaluates it at the end.

    It also evaluates every 100 batches if `often`, and otherwise after each epoch.
    """
    rng, size = np.random.default_rng([recipe.seed, 1]), recipe.batch_size
    in_epoch = -(-examples // size)
    last = min(recipe.epochs * in_epoch, recipe.max_batches or recipe.epochs * in_epoch)
    done, seconds, losses, order = 0, 0.0, [], np.arange(0)
    while done < last:
        start = time.perf_counter()
        order = order if len(order) else rng.permutation(examples)
        count = min(EVALUATE_EVERY - done % EVALUATE_EVERY, last - done) * size
        losses.append(run(order[:count]))
        order, done = order[count:], done + len(losses[-1])
        seconds += time.perf_counter() - start
        if done == last or (done % EVALUATE_EVERY == 0 if often else not len(order)):
            loss = float(np.concatenate(losses).mean(dtype=float))
            point = Point(done, done / in_epoch, seconds, loss, accuracy())
            losses.clear()
            yield point
            if recipe.target_accuracy is not None and point.test_accuracy >= recipe.target_accuracy:
                return


def accuracy_of(model: MLP, data: DataSet) -> Callable[[], float]:
    images = model.device.to_device(data.test.images)
    return lambda: float((model.classify_pixels(images) == data.test.labels).mean())


class Training(NamedTuple):
    """A trained model with its history."""

    model: MLP
    form: str
    history: list[Point]


def train(
    data: DataSet,
    recipe: Recipe | None = None,
    *,
    device: str | Device = "auto",
    out: str | os.PathLike[str] | None = None,
    on_point: Callable[[Point], None] = lambda _: None,
) -> Training:
    """Trains a new network, and saves it in `out`.

    If the loss turns NaN, or on Ctrl-C, the last good weights are saved, and the error goes on.
    They do not replace an existing `out`, but go beside it with `.partial` in their name.
    """
    recipe = recipe or Recipe()
    trainer = recipe.trainer(data, device)
    accuracy = accuracy_of(trainer.model, data)
    history = follow_and_save(recipe, len(data.train.labels), trainer, accuracy, out, on_point)
    return Training(trainer.model, trainer.form, history)


class Learner(Protocol):
    model: MLP  # with the last good weights
    batches: int

    def run(self, order: np.ndarray, /) -> np.ndarray: ...


def follow_and_save(
    recipe: Recipe,
    examples: int,
    learner: Learner,
    accuracy: Callable[[], float],
    out: str | os.PathLike[str] | None,
    on_point: Callable[[Point], None],
) -> list[Point]:
    """Trains as `follow` does, and saves the weights in `out`."""
    path, history = None if out is None else Path(out), []
    if path:
        check_weights_path(path)
    often = recipe.target_accuracy is not None
    try:
        for point in follow(recipe, examples, learner.run, accuracy, often):
            history.append(point)
            on_point(point)
    except (DivergedError, KeyboardInterrupt) as error:
        if path:
            path = path_for_unfinished(path)
            learner.model.save(path)
            error.add_note(f"the last good weights, after {learner.batches} batches, are in {path}")
        raise
    if path:
        learner.model.save(path)
    return history
