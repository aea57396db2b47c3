"""Everyday `__device__` helpers: one default run each on the CPU device, and then a race on a GPU.

The runs are a sweep under `runs/functions/`, so one that is cut short goes on. What is raced is the
`best.cuh` that each left, with its range guard if it has one. No GPU has had a say in it, so a
wrong estimate shows as a loss.
"""

from pathlib import Path
from typing import Any

from ...agents import sweep
from ...agents.common.folder import REPORT
from ...envs import Evidence, Task, Verifier, find_task
from ...envs.exports import header_body
from ...envs.speed.race import checked, peer_bodies
from ...envs.speed.timing import BodyTimer
from ...envs.tasks.guards import range_test
from ...envs.tasks.ranges import without_ranges
from ...envs.tasks.suites.functions import FUNCTIONS
from ...files import read_text
from ...grammar import Body
from ...runtime import Device
from ...runtime.toolchain import ToolError
from ..harness.nvcc import Field, raced, racing_device
from ..harness.results import commit, row

_SECONDS, _THREADS = 60, 2


def searched() -> dict[str, Path]:
    """Each function's run."""
    out = Path("runs", "functions", commit() or "")
    summary = sweep("functions", seeds=1, seconds=_SECONDS, out=out, device="cpu", threads=_THREADS)
    if summary.unfinished:
        raise ToolError(str(summary))
    return {name: out / name / "ppo" / "seed-0" for name in FUNCTIONS}


def evidence_everywhere(task: Task, ours: Body, verifier: Verifier) -> Evidence:
    """For inputs in range. A header that is wrong there or anywhere else is an error."""
    verdicts = [verifier.check(ours)]
    if range_test(task):
        with Verifier(without_ranges(task), verifier.device) as everywhere:
            verdicts.append(everywhere.check(ours))
    for verdict in verdicts:
        if not verdict.right:
            device = verifier.device.name
            raise ToolError(f"the best.cuh of {task.name} is wrong on {device}: {verdict}")
    assert verdicts[0].evidence
    return verdicts[0].evidence


def _prepare(name: str, folder: Path, device: Device) -> Field:
    task = find_task(name, device=device)
    with Verifier(task, device) as verifier:
        ours = header_body(task, read_text(folder / "best.cuh"), device.arch)
        timer = BodyTimer(verifier)
        evidence = evidence_everywhere(task, ours, verifier)
        bodies = {"ours": ours, **peer_bodies(task, device.arch)}
        checks = {name: checked(timer, verifier, body) for name, body in bodies.items()}
    checks["ours"]["evidence"] = evidence.level
    return Field(timer, bodies, checks)


def _row(name: str, report: dict[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """Where the verdict is to keep the user's code, that is the peer, and the speed-up is 1."""
    ours, cycles, keeps = results.pop("ours"), dict(report["cycles"]), report["keep_yours"]
    peer_name, peer = min(results.items(), key=lambda pair: pair[1]["seconds"])
    estimate = cycles.pop("ours", None)
    advice = "take ours with its guard" if report["guarded"] else "take ours"
    return row(
        name,
        (peer if keeps else ours)["seconds"],
        peer_name,
        peer["seconds"],
        ours["error"],
        estimated_speedup=None if keeps or not estimate else min(cycles.values()) / estimate,
        outcome="keep yours" if keeps else f"{advice}, {ours['evidence']}",
        program=report["sass"],
        details={"ours": ours, **results},
    )


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device, folders = racing_device(device_name, "functions"), searched()
    results = raced(lambda name: _prepare(name, folders[name], device), list(folders), device)
    reports = (REPORT.read_json(folder / "report.json") for folder in folders.values())
    return device.name, list(map(_row, folders, reports, results))
