"""Programs whose sizes change, against the better of eager PyTorch and Inductor's default mode.

Each side has a process with empty caches, and a core. They make their first passes side by side,
and afterwards take turns on the card. A row `CASE/specialised` is one of `bench fusion`'s.
"""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

from ...runtime.children import Child
from ..harness.progress import Finished, chosen
from ..harness.results import against_the_best, table, with_notes
from ..harness.workers import Outcome, Workers

_ROUNDS, _SPECIALISED = 3, "specialised"
_RIVALS = {"cpu": ["ours", "eager"], "cuda": ["ours", "eager", "Inductor"]}
Side = tuple[Child, Outcome]


def _prepared(workers: Workers, job: tuple[str, str], core: int) -> Side:
    name, side = job
    child = workers.started(workers.caches(name, side))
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
    first = {side: outcome["first"] for side, (_, outcome) in sides.items()}
    more = {"compile_seconds": first["ours"], "peer_compile_seconds": first.get("Inductor")}
    more["seconds_by_peer"] = {side: times[side] for side in sides if side != "ours"}
    return against_the_best(name, times, sides["ours"][1]["error"], **more)


def run(device_name: str | None, only: Sequence[str] = (), limit: float = 900) -> Finished:
    from ..cases import fusion, sizes

    names = chosen(only, [*sizes.CASES, *(f"{name}/{_SPECIALISED}" for name in fusion.CASES)])
    with Workers(__name__, device_name, limit, names) as workers:
        rivals = _RIVALS[workers.device.type]
        pending = workers.progress.pending
        sides = {name: rivals if name in sizes.CASES else [_SPECIALISED] for name in pending}
        jobs = [(name, side) for name in sides for side in sides[name]]
        prepare = functools.partial(_prepared, workers)
        ready = dict(zip(jobs, workers.map_on_cores(prepare, jobs), strict=True))
        for name in sides:
            own = {side: ready[name, side] for side in sides[name]}
            workers.progress.add(name, _timed(workers, name, own))
            for child, _ in own.values():
                child.stop()
    return workers.progress.finish()


def summary(results: dict[str, Any]) -> str:
    """What the first pass takes, compiling included."""
    keys = "compile_seconds", "peer_compile_seconds"
    programs = [x for x in results["rows"] if x["peer"] != _SPECIALISED]
    lines = [[x["case"], *(f"{x[key]:.1f}" if x[key] else "" for key in keys)] for x in programs]
    notes = dict(results["failures"])
    if shares := {x["case"]: x["speedup"] for x in results["rows"] if x["peer"] == _SPECIALISED}:
        mean = statistics.geometric_mean(shares.values())
        least = min(shares, key=shares.__getitem__)
        notes["share of the specialised speed, in the geometric mean"] = f"{mean:.2f}"
        notes[f"the least share, in {least}"] = f"{shares[least]:.2f}"
    return with_notes(["Case", "First pass, s", "Inductor's"], lines, notes)


def without_kernel_rows(results: dict[str, Any]) -> str:
    """As the manual shows it."""
    programs = [dict(row) for row in results["rows"] if row["peer"] != _SPECIALISED]
    for row in programs:
        del row["compile_seconds"]  # The summary has it.
    return f"{table(results | {'rows': programs})}\n\n{summary(results)}"
