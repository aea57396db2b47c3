"""The trainer's settings, and their YAML file."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...files import FileError, read_settings

_LIMITS = {"heads": 256, "dim": 4096, "patch": 256, "volumes": 100_000, "slices": 1024}
_MOST = (1 << 31) - 1
_MOST_GENERATED = 500_000  # slices


@dataclass(frozen=True)
class Config:
    """The detector's settings, as its YAML file has them."""

    data: str | None = None
    """an .npz of volumes, labels and boxes; without it, volumes are generated"""
    out: str = "runs/slices"
    """the folder for the checkpoints"""
    volumes: int = 2200
    """how many to generate, those for validation included"""
    slices: int = 8
    """in a generated volume"""
    validation: float = 0.1
    """the share of the volumes that is held out"""
    epochs: int = 4
    batch_size: int = 8
    """in volumes"""
    lr: float = 0.01
    """Adam's first rate, which falls to 0 along a cosine"""
    box_weight: float = 10.0
    """of the boxes' smooth L1 loss, beside the classes' cross-entropy"""
    heads: int = 8
    dim: int = 32
    patch: int = 4
    scale: float = 1.0
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            least, most = int(name != "seed"), _LIMITS.get(name, _MOST)
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if field.type is int:
                right = number and isinstance(value, int) and least <= value <= most
                rule = f"a whole number from {least} to {most:,}"
            elif field.type is float:
                right = number and abs(value) < math.inf and (value > 0 or name == "scale")
                rule = "a number" if name == "scale" else "a positive number"
            else:
                right, rule = isinstance(value, str) or value is field.default, "text"
            if not right:
                raise ValueError(f"{name} must be {rule}, not {value!r}")
        if self.validation >= 1:
            raise ValueError(f"validation is a share such as 0.1, not {self.validation}")
        if self.volumes * self.slices > _MOST_GENERATED:
            raise ValueError(f"volumes times slices is over the limit of {_MOST_GENERATED:,}")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Config":
        """Paths in the file count from its folder."""
        path, types = Path(path), {field.name: field.type for field in dataclasses.fields(cls)}
        settings: dict[str, Any] = {"out": cls.out} | read_settings(path, types)
        for name in {"data", "out"} & set(settings):
            settings[name] = str(path.parent / Path(settings[name]).expanduser())
        try:
            return cls(**settings)
        except ValueError as error:
            raise FileError(f"{path}: {error}") from None
