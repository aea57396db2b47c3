"""What every kind of task has."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...files import FileError, read_text
from .types import TaskError


class BaseTask(ABC):
    """Each kind of task is a frozen dataclass of this type."""

    KIND: ClassVar[str]  # in words, for errors
    name: str

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Plain data that changes with the task's meaning. Runs resume and pool only if equal.

        It is the same on every processor.
        """

    def first_identity(self) -> dict[str, Any]:
        """As runs without "values" stored it: with "answers", a digest of every bit of a float."""
        return self.identity()


def read_task_file(path: Path) -> str:
    try:
        return read_text(path)
    except FileError as error:
        raise TaskError(str(error)) from None


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def coarse(values: np.ndarray) -> bytes:
    """Floats in steps of about 2%. NumPy's last bits, and its NaNs, differ between processors."""
    values = np.asarray(values, float)
    floor = min(np.abs(values[np.isfinite(values)]).max(initial=0), 1) / 64 or 1
    steps = np.nan_to_num(np.arcsinh(values / floor) * 63.7, nan=3e6, posinf=2e6, neginf=-2e6)
    return np.rint(steps).astype("<i4").tobytes()
