"""The folder that holds one run."""

import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from ...envs.tasks.base import BaseTask, digest
from ...files import FileError, Format, check_writable
from .policy_files import POLICY_FILE

RUN = Format("ptxgym-run", 1)
CHECKPOINT = Format("ptxgym-checkpoint", 1)
REPORT = Format("ptxgym-report", 1)
_RUNS = Path("runs")
_OUTPUTS = ("run.json", "checkpoint.npz", "report.json", "best.sass", "best.ptx", "curve.png")
_OUTPUTS += ("best.cuh", "best_triton.py", "report.html", POLICY_FILE)


@functools.lru_cache(maxsize=1)
def task_hash(task: BaseTask) -> str:
    """The same for tasks that differ only in name."""
    return digest(json.dumps(task.identity() | {"name": ""}).encode())


def stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)[:60]


def new_folder(task: BaseTask) -> Path:
    _RUNS.mkdir(exist_ok=True)
    number = 1
    while True:
        with suppress(FileExistsError):
            (folder := _RUNS / f"{stem(task.name)}-{number}").mkdir()
            return folder
        number += 1


def latest_folder(task: BaseTask) -> Path:
    pattern = re.compile(re.escape(stem(task.name)) + r"-\d+")
    runs = [x for x in _RUNS.glob("*/run.json") if pattern.fullmatch(x.parent.name)]
    if not runs:
        raise FileError(
            f"{_RUNS}/ holds no run of {task.name} to resume; name its folder with --out"
        )
    return max(runs, key=lambda path: path.stat().st_mtime).parent


def check_folder(folder: Path, resume: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileError(f"{folder} is a file, not a folder")
    if resume and not (folder / "run.json").exists():
        raise FileError(f"{folder} holds no run to resume")
    check_writable(folder / "run.json")
    held = [name for name in _OUTPUTS if (folder / name).exists()]
    if held and not resume:
        raise FileError(f"{folder} already holds a run ({held[0]}): use --resume, or another --out")


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    """Keeps other processes out. The lock dies with this one, so a killed run can be resumed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise FileError(f"another process is running in {folder}") from None
    with held:
        check_folder(folder, resume)
        yield


class RunFolder(ExitStack):
    """`out`, or else the task's latest folder to resume, or else a new one under `runs/`."""

    def __init__(self, task: BaseTask, out: str | os.PathLike[str] | None, resume: bool) -> None:
        super().__init__()
        self._task, self._resume = task, resume
        self._named = Path(out) if out is not None else latest_folder(task) if resume else None
        if self._named is not None:
            check_folder(self._named, resume)

    @functools.cached_property
    def path(self) -> Path:
        """It is made and claimed at its first use, so that a refused run leaves nothing behind."""
        self.enter_context(claimed(path := self._named or new_folder(self._task), self._resume))
        return path
