"""Measured times of kernels, with the facts from which their menus can be made again."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...compiler import Target
from ...compiler.scheduling.learned.menus import FIELDS
from ...compiler.scheduling.learned.storing import as_json, from_json, whole
from ...files import FileError, Format

TIMINGS, TIMINGS_FILE = Format("ptxgym-timings", 1), "timings.npz"
SHIPPED_TIMINGS = Path(__file__).with_name(TIMINGS_FILE)  # behind the package's own policy


class Timing(NamedTuple):
    task: str
    facts: Any
    choice: tuple[int, ...]  # the numbers of a schedule, a tiling or a sweep
    seconds: float  # with the kernels that exist only because of that choice
    is_whole: bool = True  # and not the first blocks of a larger kernel


@dataclass
class Timings:
    """Kernels' times on one card. A row has a task, a kernel's facts, its schedule and seconds."""

    device: str
    target: Target
    rows: list[Timing]

    def save(self, path: Path) -> None:
        tasks, facts = ({x[n]: None for x in self.rows} for n in range(2))
        fields = {"device": self.device, "target": self.target, "tasks": [*tasks]}
        choices = [(*x.choice, *[-1] * (FIELDS - len(x.choice))) for x in self.rows]
        arrays = {
            "task": _positions(tasks, (x.task for x in self.rows)),
            "facts": _positions(facts, (x.facts for x in self.rows)),
            "choices": np.array(choices, np.int16).reshape(-1, FIELDS).T.copy(),
            "nanoseconds": np.array([round(x.seconds * 1e9) for x in self.rows], np.int64),
            "is_whole": np.array([x.is_whole for x in self.rows], bool),
        }
        TIMINGS.write_arrays(path, fields | {"facts": [*map(as_json, facts)]}, arrays)

    @classmethod
    def load(cls, path: Path) -> "Timings":
        fields, arrays = TIMINGS.read_arrays(path)
        with whole(path):
            distinct = list(map(from_json, fields["facts"]))
            tasks = [fields["tasks"][n] for n in arrays["task"].tolist()]
            facts = [distinct[n] for n in arrays["facts"].tolist()]
            choices = [tuple(x for x in row if x >= 0) for row in arrays["choices"].T.tolist()]
            seconds = [time / 1e9 for time in arrays["nanoseconds"].tolist()]
            columns = tasks, facts, choices, seconds, arrays["is_whole"].tolist()
            rows = [Timing(*row) for row in zip(*columns, strict=True)]
            return cls(fields["device"], Target(*fields["target"]), rows)

    @classmethod
    def joined(cls, parts: Sequence["Timings"]) -> "Timings":
        if len(cards := sorted({x.device for x in parts})) > 1:
            raise ValueError(f"the timings come from different devices: {' and '.join(cards)}")
        return cls(parts[0].device, parts[0].target, [x for part in parts for x in part.rows])


def load_timings(folder: str | os.PathLike[str] = SHIPPED_TIMINGS.parent) -> Timings:
    """Those that `ptxgym learn collect` has put in a folder, or by default the package's."""
    if not (path := Path(folder, TIMINGS_FILE)).is_file():
        raise FileError(f"there is no {path}: `ptxgym learn collect` makes it")
    return Timings.load(path)


def _positions(distinct: Iterable[Any], values: Iterable[Any]) -> np.ndarray:
    numbers = {x: n for n, x in enumerate(distinct)}
    return np.array([numbers[x] for x in values], np.int32)
