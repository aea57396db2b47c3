"""What a sweep keeps in each run's folder. These files are all of its state."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...files import FileError, Format
from .jobs import Conditions

RECORD = Format("ptxgym-sweep-run", 1)
FILE, LOCK = "sweep-run.json", ".sweep-lock"


@dataclass(frozen=True)
class Result:
    """It is taken as the run ends, so a later `train --resume` in that folder does not alter it."""

    solved: bool
    seconds_to_solve: float | None
    seconds: float
    episodes: int
    evaluations: int | None
    instructions: int | None
    evidence: str | None
    estimated_cycles: float | None
    device: str
    arch: int
    version: str
    host: str
    cores: float  # Well below 1 in a long run, it shows that the machine was busy.


@dataclass(frozen=True)
class Record:
    task: str
    agent: str
    seed: int
    conditions: Conditions
    starts: int = 1
    result: Result | None = None
    error: str | None = None

    def save(self, folder: Path) -> None:
        RECORD.write_json(folder / FILE, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Record | None":
        if not (path := folder / FILE).exists():
            return None
        fields: dict[str, Any] = RECORD.read_json(path)
        try:
            fields["result"] = fields["result"] and Result(**fields["result"])
            record = cls(**fields)
            if not all(isinstance(record.conditions[x], dict) for x in ("sweep", "task", "agent")):
                raise TypeError("its conditions are not objects")
        except (KeyError, TypeError) as error:
            raise FileError(f"{path} is damaged: {error}") from None
        return record


def records_in(out: Path) -> dict[Path, Record]:
    """By folder, which is `out/TASK/AGENT/seed-N`."""
    folders = sorted(path.parent for path in out.glob(f"*/*/*/{FILE}"))
    return {folder: record for folder in folders if (record := Record.load(folder))}
