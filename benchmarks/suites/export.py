"""Exported models, against the same ones under `torch.compile` with our backend, and AOTInductor.

A start is the time from creating a process to its first result on the host.
Each side of each case compiles in a process of its own, and all do so at once.
"""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ...files import markdown_table
from ...runtime.children import Child
from ...runtime.device import usable_cores
from ...runtime.timing import HostEvent, Timer
from ..harness.workers import Outcome, Workers, with_empty_caches

CASES = ("resnet50-1", "bert-1x128")
_STARTS = {
    "ours": """from ptxgym import nn_ptx
nn_ptx.load("model.ptxgym", "{device}")(numpy.load("input.npy"))""",
    "AOTInductor": """import torch, torch._inductor.codecache
x = torch.from_numpy(numpy.load("input.npy")).to("{device}")
run = torch._inductor.aoti_load_package("model.pt2")
run(x.bfloat16() if x.is_floating_point() else x).cpu()""",
}


def _start_seconds(folder: Path, side: str, device: str) -> float:
    """The process leaves at once, so that its exit is not timed. AOTInductor keeps its caches."""
    program = f"import numpy, os\n{_STARTS[side].format(device=device)}\nos._exit(0)"
    environment = {**os.environ, **with_empty_caches(folder / side)} if side != "ours" else None
    start = functools.partial(
        subprocess.run, [sys.executable, "-c", program], check=True, cwd=folder, env=environment
    )
    return Timer(HostEvent, warm_up=0, samples=3 if side == "ours" else 1).seconds(start)


def _sides(device: str) -> list[str]:
    """The first one's process goes on to time them all."""
    return ["torch.compile", "ours"] if device == "cpu" else ["torch.compile", *_STARTS]


def _compiled(workers: Workers, folder: Path, job: tuple[str, str]) -> tuple[Child, Outcome]:
    name, side = job
    threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(1, usable_cores() // len(CASES) - 1))}
    caches = with_empty_caches(folder / name / side)
    child = workers.started(caches | threads if side == "AOTInductor" else caches)
    outcome = workers.step(child, name=name, side=side, folder=str(folder / name))
    if side in _STARTS:
        child.stop()
    return child, outcome


def run(device_name: str | None, limit: float = 900) -> tuple[str, list[Outcome], dict[str, Any]]:
    from ...nn_ptx.backend import problems as backend
    from ..harness.progress import Progress

    device = backend.torch_device(device_name or "auto")
    progress = Progress(CASES, backend.device_name(device))
    names, sides = progress.pending, _sides(str(device))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Workers(f"{__name__}_worker", str(device), limit) as workers,
    ):
        jobs = list(itertools.product(names, sides))
        compile_one = functools.partial(_compiled, workers, Path(folder))
        ready = dict(zip(jobs, workers.map(compile_one, jobs, usable_cores()), strict=True))
        for name in names:
            failures = {x: ready[name, x][1]["failure"] for x in sides if ready[name, x][1]}
            peer_failure = failures.pop("AOTInductor", None)  # It costs only that column.
            if failures:
                progress.add(name, {"failure": min(failures.values())})
                continue
            outcome = workers.step(ready[name, sides[0]][0])
            if "failure" not in outcome:
                start = functools.partial(_start_seconds, Path(folder, name), device=str(device))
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
    rows = []
    for x in results["rows"]:
        starts, peer = x["start_seconds"], x["seconds_by_peer"].get("AOTInductor")
        rows.append(
            [
                x["case"],
                *(f"{starts[side]:.1f}" if side in starts else "" for side in _STARTS),
                f"{peer / x['seconds']:.2f}" if peer else "",
            ]
        )
    titles = ["Case", "Start, s", "AOTInductor's", "Speed-up of a call over AOTInductor"]
    notes = [f"- {case}: {why}" for case, why in results["failures"].items()]
    notes += [
        f"- {x['case']}, in AOTInductor: {x['peer_failure']}"
        for x in results["rows"]
        if x.get("peer_failure")
    ]
    return "\n".join([markdown_table(titles, rows), "", *notes]).strip()
