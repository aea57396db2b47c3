"""Exported models, against the same ones under `torch.compile` with our backend, and AOTInductor.

A start is the time from creating a process to its first result on the host.
Each side of each case compiles in a process of its own, and all do so at once.
"""

import functools
import itertools
import os
import subprocess
import sys
from typing import Any

from ...runtime.children import Child
from ...runtime.device import usable_cores
from ...runtime.timing import HostEvent, Timer
from ..harness.progress import Finished
from ..harness.results import with_notes
from ..harness.workers import Outcome, Workers

CASES = ("resnet50-1", "bert-1x128")
_STARTS = {
    "ours": """from ptxgym import nn_ptx
nn_ptx.load("model.ptxgym", "{device}")(numpy.load("input.npy"))""",
    "AOTInductor": """import torch, torch._inductor.codecache
x = torch.from_numpy(numpy.load("input.npy")).to("{device}")
run = torch._inductor.aoti_load_package("model.pt2")
run(x.bfloat16() if x.is_floating_point() else x).cpu()""",
}


def _start_seconds(workers: Workers, name: str, side: str) -> float:
    """The process leaves at once, so that its exit is not timed. AOTInductor keeps its caches."""
    program = f"import numpy, os\n{_STARTS[side].format(device=workers.device)}\nos._exit(0)"
    environment = {**os.environ, **workers.caches(name, side)} if side != "ours" else None
    command, folder = [sys.executable, "-c", program], workers.folder / name
    start = functools.partial(subprocess.run, command, check=True, cwd=folder, env=environment)
    return Timer(HostEvent, warm_up=0, samples=3 if side == "ours" else 1).seconds(start)


def _sides(device: str) -> list[str]:
    """The first one's process goes on to time them all."""
    return ["torch.compile", "ours"] if device == "cpu" else ["torch.compile", *_STARTS]


def _compiled(workers: Workers, job: tuple[str, str]) -> tuple[Child, Outcome]:
    name, side = job
    threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(1, usable_cores() // len(CASES) - 1))}
    caches = workers.caches(name, side)
    child = workers.started(caches | threads if side == "AOTInductor" else caches)
    outcome = workers.step(child, name=name, side=side, folder=str(workers.folder / name))
    if side in _STARTS:
        child.stop()
    return child, outcome


def run(device_name: str | None, limit: float = 900) -> Finished:
    with Workers(__name__, device_name, limit, CASES) as workers:
        progress = workers.progress
        names, sides = progress.pending, _sides(str(workers.device))
        jobs = list(itertools.product(names, sides))
        compile_one = functools.partial(_compiled, workers)
        ready = dict(zip(jobs, workers.map(compile_one, jobs, usable_cores()), strict=True))
        for name in names:
            failures = {x: ready[name, x][1]["failure"] for x in sides if ready[name, x][1]}
            peer_failure = failures.pop("AOTInductor", None)  # It costs only that column.
            if failures:
                progress.add(name, {"failure": min(failures.values())})
                continue
            outcome = workers.step(ready[name, sides[0]][0])
            if "failure" not in outcome:
                start = functools.partial(_start_seconds, workers, name)
                outcome["start_seconds"] = {"ours": start("ours")}
                try:
                    if "AOTInductor" in outcome["seconds_by_peer"]:
                        outcome["start_seconds"]["AOTInductor"] = start("AOTInductor")
                except subprocess.CalledProcessError:
                    peer_failure = "a new process cannot run its package"
                outcome["peer_failure"] = peer_failure
            progress.add(name, outcome)
    return progress.finish()


def summary(results: dict[str, Any]) -> str:
    rows, notes = [], dict(results["failures"])
    for x in results["rows"]:
        starts, peer = x["start_seconds"], x["seconds_by_peer"].get("AOTInductor")
        seconds = (f"{starts[side]:.1f}" if side in starts else "" for side in _STARTS)
        rows.append([x["case"], *seconds, f"{peer / x['seconds']:.2f}" if peer else ""])
        if failure := x.get("peer_failure"):
            notes[f"{x['case']}, in AOTInductor"] = failure
    titles = ["Case", "Start, s", "AOTInductor's", "Speed-up of a call over AOTInductor"]
    return with_notes(titles, rows, notes)
