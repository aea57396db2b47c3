"""Exported models, against the same ones under `torch.compile` with our backend, and AOTInductor.

A start is the time from creating a process to its first result on the host.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ...files import markdown_table
from ...runtime.timing import HostEvent, Timer
from ..harness.workers import Outcome, Workers, with_empty_caches

CASES = ("resnet50-1", "bert-1x128")
_STARTS = {
    "ours": """from ptxgym import nn_ptx
nn_ptx.load("model.ptxgym", "{device}")(numpy.load("input.npy"))""",
    "AOTInductor": """import torch
x = torch.from_numpy(numpy.load("input.npy")).to("{device}")
run = torch._inductor.aoti_load_package("model.pt2")
run(x.bfloat16() if x.is_floating_point() else x).cpu()""",
}


def _start_seconds(folder: Path, side: str, device: str) -> float:
    """The process leaves at once, so that its exit is not timed."""
    program = f"import numpy, os\n{_STARTS[side].format(device=device)}\nos._exit(0)"
    start = functools.partial(
        subprocess.run, [sys.executable, "-c", program], check=True, cwd=folder
    )
    return Timer(HostEvent, warm_up=0, samples=3 if side == "ours" else 1).seconds(start)


def run(device_name: str | None, limit: float = 900) -> tuple[str, list[Outcome], dict[str, Any]]:
    from ...nn_ptx.backend import problems as backend
    from ..harness.progress import Progress

    device = backend.torch_device(device_name or "auto")
    progress = Progress(CASES, backend.device_name(device))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Workers(f"{__name__}_worker", str(device), limit) as workers,
    ):

        def exported(name: str) -> Any:
            (own := Path(folder, name)).mkdir()
            child = workers.started(with_empty_caches(own))
            return child, workers.step(child, name=name, folder=str(own))

        names = progress.pending
        for name, (child, found) in zip(names, workers.map(exported, names, 2), strict=True):
            outcome = found if "failure" in found else workers.step(child)
            if "failure" not in outcome:
                start = functools.partial(_start_seconds, Path(folder, name), device=str(device))
                outcome["start_seconds"] = {side: start(side) for side in found["sides"]}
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
    return "\n".join([markdown_table(titles, rows), "", *notes]).strip()
