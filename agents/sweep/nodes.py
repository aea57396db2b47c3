"""A worker on another machine, which need not see the sweep's folder or the user's files."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...files import write_bytes
from .pool import Job, Lost, Process
from .records import FILE, LOCK

Files = dict[str, bytes]


class Parcel(NamedTuple):
    job: Job
    cwd: str
    inputs: Files  # the files that the job names, by their paths
    mark: Files  # a file in the sweep's folder, by which a node knows that it sees the same one
    saved: Files  # what the run's folder holds already

    @classmethod
    def of(cls, job: Job, mark: Path) -> "Parcel":
        inputs: Files = {}

        def pack(path: str) -> str:
            inputs.update({path: Path(path).read_bytes()} if Path(path).is_file() else {})
            return path

        job.with_paths(pack)
        marked = {str(mark.absolute()): mark.read_bytes()}
        return cls(job, os.getcwd(), inputs, marked, _contents(Path(job.folder)))


def _contents(folder: Path) -> Files:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _unpack(files: Files, folder: Path) -> None:
    """The record comes last, since it says that the rest is whole."""
    for name in sorted(files, key=lambda name: name == FILE):
        write_bytes(folder / name, files[name])


def bring_back(files: Files, folder: Path) -> None:
    """Makes a run's folder what it was on the node."""
    write_bytes(folder / LOCK, b"")  # It marks the folder as a sweep's, before its record is there.
    for name in _contents(folder).keys() - files.keys():
        (folder / name).unlink()
    _unpack(files, folder)


def _has(files: Files, cwd: str) -> bool:
    with contextlib.suppress(OSError):
        return all(Path(cwd, path).read_bytes() == data for path, data in files.items())
    return False


class Node:
    """The class of the Ray actors. It holds a card or cores for one worker process."""

    def __init__(self, location: str, environment: Mapping[str, str]) -> None:
        self._process, self._cwd = Process(location, environment), ""
        self._scratch = tempfile.TemporaryDirectory(prefix="ptxgym-")

    def ping(self) -> None:
        """It returns once the actor has its resources."""

    def interrupt(self) -> None:
        self._process.interrupt()

    def close(self) -> None:
        self._process.close()
        self._scratch.cleanup()

    def run(self, parcel: Parcel) -> tuple[Lost | None, Files]:
        """Also returns the run's files, unless it could write them in their own place."""
        job, cwd, scratch = parcel.job, parcel.cwd, Path(self._scratch.name)
        if not (os.path.isdir(cwd) and _has(parcel.inputs, cwd)):
            cwd, names = str(scratch), {path: Path(path).name for path in parcel.inputs}
            _unpack({names[path]: data for path, data in parcel.inputs.items()}, scratch)
            job = job.with_paths(lambda path: names.get(path, path))
        if cwd != self._cwd:
            self._process.restart()
            self._cwd = cwd
        if _has(parcel.mark, cwd):
            return self._process.run(job, cwd), {}
        _unpack(parcel.saved, folder := scratch / ".run")
        lost, files = self._process.run(replace(job, folder=str(folder)), cwd), _contents(folder)
        shutil.rmtree(folder, ignore_errors=True)
        if "report.json" in files:
            here, there = (json.dumps(x).encode() for x in (str(folder), job.folder))
            files["report.json"] = files["report.json"].replace(here, there)
        return lost, files
