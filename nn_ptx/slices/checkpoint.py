"""The trainer's state as a file."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...files import FileError, Format
from .config import Config
from .model import Pool, SliceDetector

CHECKPOINT = Format("ptxgym-slices", 1)
_ADAM = ("step", "exp_avg", "exp_avg_sq")


class Checkpoint(NamedTuple):
    config: Config
    classes: int
    data_digest: str
    step: int
    history: list[dict[str, float]]
    arrays: dict[str, np.ndarray]

    def save(self, path: Path) -> None:
        fields: dict[str, Any] = self._asdict() | {"config": dataclasses.asdict(self.config)}
        CHECKPOINT.write_arrays(path, fields, fields.pop("arrays"))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        fields, arrays = CHECKPOINT.read_arrays(path)
        try:
            return cls(Config(**fields.pop("config")), **fields, arrays=arrays)
        except (KeyError, TypeError, ValueError) as error:
            raise FileError(f"{path} is damaged: {error}") from None

    def detector(self, pool: Pool) -> SliceDetector:
        """With the stored weights, or else with first ones drawn from the seed."""
        config = self.config
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            model = SliceDetector(
                self.classes, config.heads, config.dim, config.patch, config.scale, pool
            )
        if self.arrays:
            try:
                model.load_state_dict({x: torch.tensor(self.arrays[x]) for x in model.state_dict()})
            except (KeyError, RuntimeError) as error:
                raise FileError(
                    f"the checkpoint's weights do not fit its settings: {error}"
                ) from None
        return model

    def restore(self, model: SliceDetector, adam: torch.optim.Adam) -> None:
        state = {
            index: {part: torch.tensor(self.arrays[f"adam.{part}.{name}"]) for part in _ADAM}
            for index, (name, _) in enumerate(model.named_parameters())
            if f"adam.step.{name}" in self.arrays
        }
        adam.load_state_dict(adam.state_dict() | {"state": state})


def arrays_of(model: SliceDetector, adam: torch.optim.Adam) -> dict[str, np.ndarray]:
    tensors = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        tensors |= {f"adam.{part}.{name}": x for part, x in adam.state[parameter].items()}
    return {name: x.detach().cpu().numpy().copy() for name, x in tensors.items()}
