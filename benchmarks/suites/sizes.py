"""Programs whose sizes change, against the better of eager PyTorch and Inductor's default mode.

Each side has a process with empty caches, and a core. They make their first passes side by side,
and afterwards take turns on the card. A row `CASE/specialised` is one of `bench fusion`'s.
"""

import functools
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...files import markdown_table
from ...runtime.children import Child
from ..harness.results import row
from ..harness.workers import Outcome, Workers, with_empty_caches

_ROUNDS, _SPECIALISED = 3, "specialised"
Side = tuple[Child, Outcome]


def _prepared(workers: Workers, folder: Path, job: tuple[str, str], core: int) -> Side:
    name, side = job
    child = workers.started(with_empty_caches(folder / name / side))
    return child, workers.step(child, name=name, side=side, core=core)


def _timed(workers: Workers, name: str, sides: dict[str, Side]) -> Outcome:
    if failed := [(side, first) for side, (_, first) in sides.items() if "failure" in first]:
        return {"failure": f"{failed[0][0]}: {failed[0][1]['failure']}"}
    if _SPECIALISED in sides:
        return workers.step(sides[_SPECIALISED][0])
    passes: dict[str, list[float]] = {side: [] for side in sides}
    for side in [*sides] * _ROUNDS:
        if "failure" in (outcome := workers.step(sides[side][0])):
            return outcome
        passes[side].append(outcome["seconds"])
    times = {side: statistics.median(seconds) for side, seconds in passes.items()}
    seconds, peer = times.pop("ours"), min(times, key=times.__getitem__)
    first = {side: outcome["first"] for side, (_, outcome) in sides.items()}
    more = {"compile_seconds": first["ours"], "peer_compile_seconds": first.get("Inductor")}
    error = sides["ours"][1]["error"]
    return row(name, seconds, peer, times[peer], error, **more, seconds_by_peer=times)


def run(
    device_name: str | None, only: Sequence[str] = (), limit: float = 900
) -> tuple[str, list[Outcome], dict[str, Any]]:
    from ...nn_ptx.backend import problems as backend
    from ..cases import fusion, sizes
    from ..harness.progress import Progress

    device = backend.torch_device(device_name or "auto")
    peers = ["eager", "Inductor"] if device.type == "cuda" else ["eager"]
    sides = {name: ["ours", *peers] for name in sizes.CASES}
    sides |= {f"{name}/{_SPECIALISED}": [_SPECIALISED] for name in fusion.CASES}
    if unknown := set(only).difference(sides):
        raise ValueError(f"there is no case {min(unknown)}: use {', '.join(sides)}")
    progress = Progress(dict.fromkeys(only or sides), backend.device_name(device))
    jobs = [(name, side) for name in progress.pending for side in sides[name]]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Workers(f"{__name__}_worker", str(device), limit) as workers,
    ):
        prepare = functools.partial(_prepared, workers, Path(folder))
        ready = dict(zip(jobs, workers.map_on_cores(prepare, jobs), strict=True))
        for name in progress.pending:
            progress.add(name, _timed(workers, name, {x: ready[name, x] for x in sides[name]}))
            for side in sides[name]:
                ready[name, side][0].stop()
    return progress.finish()


def summary(results: dict[str, Any]) -> str:
    """What the first pass takes, compiling included."""
    keys = "compile_seconds", "peer_compile_seconds"
    programs = [x for x in results["rows"] if x["peer"] != _SPECIALISED]
    lines = [[x["case"], *(f"{x[key]:.1f}" if x[key] else "" for key in keys)] for x in programs]
    notes = [f"- {case}: {why}" for case, why in results["failures"].items()]
    if shares := [x["speedup"] for x in results["rows"] if x["peer"] == _SPECIALISED]:
        mean = statistics.geometric_mean(shares)
        notes.append(f"- share of the specialised speed, in the geometric mean: {mean:.2f}")
    return "\n".join([markdown_table(["Case", "First pass, s", "Inductor's"], lines), "", *notes])
