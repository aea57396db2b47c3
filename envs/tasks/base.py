"""What every kind of task has."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar


class BaseTask(ABC):
    """Each kind of task is a frozen dataclass of this type."""

    KIND: ClassVar[str]  # in words, for errors
    name: str

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Plain data that changes with the task's meaning. Runs resume and pool only if equal."""
