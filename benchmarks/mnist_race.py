"""Trains our network and PyTorch's from the same weights, on the same batches."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..files import markdown_table, new_figure, write_figure
from ..nn_ptx.mnist import DataSet, Point, Recipe, follow
from ..nn_ptx.mnist.training import accuracy_of
from ..runtime import Device
from .harness.racing import open_beside_torch
from .peers.torch_mlp import TorchTrainer

MILESTONES = (0.6, 0.9, 0.97)


@dataclass(frozen=True)
class Race:
    device: str
    form: str
    recipe: Recipe
    histories: dict[str, list[Point]]

    def reached(self, side: str, accuracy: float) -> Point | None:
        return next((x for x in self.histories[side] if x.test_accuracy >= accuracy), None)

    def __str__(self) -> str:
        head, rows = [y for x in MILESTONES for y in (f"Batches to {x:.0%}", "Seconds")], []
        for side, history in self.histories.items():
            row = [side]
            for x in (self.reached(side, accuracy) for accuracy in MILESTONES):
                row += [f"{x.batches:,}", f"{x.seconds:.3g}"] if x else ["not reached", ""]
            rows.append([*row, f"{history[-1].test_accuracy:.2%}"])
        return markdown_table(["Trainer", *head, "Last accuracy"], rows)

    def as_json(self) -> dict[str, Any]:
        sides = {
            side: {
                "test_accuracy": history[-1].test_accuracy,
                "milestones": {
                    str(x): (point := self.reached(side, x)) and point._asdict() for x in MILESTONES
                },
                "history": [point._asdict() for point in history],
            }
            for side, history in self.histories.items()
        }
        return {
            "device": self.device,
            "form": self.form,
            "recipe": asdict(self.recipe),
            "trainers": sides,
        }

    def plot(self, path: Path) -> None:
        figure, (by_batch, by_time) = new_figure(9, 3.6, 1, 2, sharey=True)
        for (side, history), style in zip(self.histories.items(), ("-", "--", ":"), strict=False):
            batches, _, seconds, _, accuracy = np.array(history).T
            by_batch.plot(batches, accuracy, style, marker=".", markersize=3, label=side)
            by_time.plot(seconds, accuracy, style, marker=".", markersize=3)
        by_batch.set(xlabel="batches", ylabel="test accuracy")
        by_time.set(xlabel=f"seconds of training on {self.device}", xscale="log")
        by_batch.legend()
        write_figure(path, figure)


def race(
    data: DataSet,
    recipe: Recipe,
    *,
    device: str | Device = "auto",
    default_mse: bool = False,
    on_point: Callable[[str, Point], None] = lambda *_: None,
) -> Race:
    """Trains beside eager PyTorch. `default_mse` adds a run with PyTorch's own `MSELoss()`."""
    device, examples, histories = open_beside_torch(device), len(data.train.labels), {}
    if default_mse and recipe.loss != "mse":
        raise ValueError("PyTorch's default MSELoss can only be set beside the mse loss")
    ours = recipe.trainer(data, device)
    start, learners = ours.model.state_dict(), {"PTX": (ours.run, accuracy_of(ours.model, data))}
    for side, loss in [
        ("PyTorch", recipe.loss),
        *[("PyTorch, default MSELoss", "mse-default")] * default_mse,
    ]:
        settings = {"batch_size": recipe.batch_size, "learning_rate": recipe.learning_rate}
        peer = TorchTrainer(start, data.train, loss=loss, device=device.location, **settings)
        peer.run(np.arange(min(examples, 3 * recipe.batch_size)))  # Its first steps load libraries.
        peer.load(start)
        learners[side] = peer.run, peer.accuracy_of(data.test)
    for side, learner in learners.items():
        for point in follow(recipe, examples, *learner, often=True):
            histories.setdefault(side, []).append(point)
            on_point(side, point)
    return Race(device.name, ours.form, recipe, histories)
