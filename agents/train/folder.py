"""The folder that holds one run."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from ...envs import KernelTask, Task
from ...files import FileError, Format, check_writable

RUN = Format("ptxgym-run", 1)
CHECKPOINT = Format("ptxgym-checkpoint", 1)
REPORT = Format("ptxgym-report", 1)
_RUNS = Path("runs")
_OUTPUTS = ("run.json", "checkpoint.npz", "report.json", "best.sass", "best.ptx", "curve.png")
_OUTPUTS += ("best.cuh", "best_triton.py", "report.html")


def identity(task: Task) -> dict[str, Any]:
    """What must stay the same for a run to go on. It changes when the reference's meaning does."""
    words, answers = _fixed_inputs(task), hashlib.sha256()
    if task.origin:  # Its answers may differ between devices, so its text stands for them.
        answers.update((task.baseline or task.origin.body.header).encode())
        words = words[:, :0]
    for type_, values in zip(
        task.outputs, task.expected(words) if words.size else (), strict=False
    ):
        answers.update(type_.words(values).tobytes())
    return {
        "name": task.name,
        "types": f"{list(task.inputs)} -> {list(task.outputs)}",
        "tolerance": [float(task.atol), float(task.rtol)],
        "banned": list(task.banned),
        "answers": answers.hexdigest()[:16],
    }


@functools.lru_cache(maxsize=1)
def task_hash(task: Task) -> str:
    """The same for tasks that differ only in name."""
    meaning = json.dumps(identity(task) | {"name": ""})
    return hashlib.sha256(meaning.encode()).hexdigest()[:16]


def _fixed_inputs(task: Task) -> np.ndarray:
    """Combinations of edge values chosen without a random generator, whose draws may change."""
    steps = np.arange(4096)
    columns = [
        x.edges().take(steps // (1 + 3 * i) + i, mode="wrap") for i, x in enumerate(task.inputs)
    ]
    return np.stack(columns)[:, task.admits(np.stack(columns))]


def stem(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)[:60]


def new_folder(task: Task | KernelTask) -> Path:
    _RUNS.mkdir(exist_ok=True)
    number = 1
    while True:
        with suppress(FileExistsError):
            (folder := _RUNS / f"{stem(task.name)}-{number}").mkdir()
            return folder
        number += 1


def latest_folder(task: Task | KernelTask) -> Path:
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
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FileError(f"another process is running in {folder}") from None
    try:
        check_folder(folder, resume)
        yield
    finally:
        lock.release()
