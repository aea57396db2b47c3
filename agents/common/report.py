"""What the reports of all kinds of run share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ...files import Format, write_text


class BaseReport(ABC):
    """The fields of `report.json`, which can also be read as `report["solved"]`."""

    FORMAT: ClassVar[Format]
    solved: bool
    interrupted: bool
    sass: str | None
    ptx: str | None
    notes: Any  # a list of sentences
    folder: Any  # a path or its text

    @abstractmethod
    def as_json(self) -> dict[str, Any]: ...

    def __getitem__(self, name: str) -> Any:
        return self.as_json()[name]

    def save(self, exports: Mapping[str, str] | None = None) -> None:
        """Writes the `best` files, and takes away any that the report no longer stands behind."""
        folder = Path(self.folder)
        for name, text in {"best.sass": self.sass, "best.ptx": self.ptx, **(exports or {})}.items():
            if text:
                write_text(folder / name, text)
            else:
                (folder / name).unlink(missing_ok=True)
        self.FORMAT.write_json(folder / "report.json", self.as_json())

    def _text(self, lines: Sequence[str], verdict: str | None = None) -> str:
        ending = [*(f"note: {x}" for x in self.notes), *[f"verdict: {verdict}"] * bool(verdict)]
        return "\n".join([*lines, *ending, f"saved in {self.folder}"])
