"""Whole networks, against the better of eager PyTorch and Inductor's `reduce-overhead`.

Each is compiled in a process with empty caches, and again in a new one that finds them filled.
The processes compile side by side, each on one core, and afterwards take turns on the card.
"""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

from ...runtime.children import Child
from ..harness.progress import Finished, chosen
from ..harness.results import with_notes
from ..harness.workers import Outcome, Workers

_AT_ONCE = 16


def _prepared(workers: Workers, name: str, core: int) -> tuple[Child, Outcome]:
    """A worker that is ready to time the case, and what compiling took."""

    def compiled(only: str = "") -> tuple[Child, Outcome]:
        child = workers.started(workers.caches(name))
        return child, workers.step(child, name=name, core=core, only=only)

    child, cold = compiled()
    if "failure" in cold:
        return child, cold
    child.stop()
    peer = {}
    if "Inductor" in cold:  # The second side in a process finds Dynamo warm, and is 15% quicker.
        child, peer = compiled("Inductor")
        child.stop()
    child, warm = compiled()
    if "failure" in warm:
        return child, warm
    found = {"compile_seconds": cold.pop("ours"), "warm_seconds": warm["ours"]}
    found["peer_compile_seconds"] = cold.pop("Inductor", None)
    return child, found | {"peer_warm_seconds": peer.get("Inductor")} | cold


def run(device_name: str | None, only: Sequence[str] = (), limit: float = 900) -> Finished:
    from ..cases.models import CASES

    with Workers(__name__, device_name, limit, chosen(only, CASES)) as workers:
        progress, prepare = workers.progress, functools.partial(_prepared, workers)
        # Those that wait for the card hold their memory on it.
        for first in range(0, len(progress.pending), _AT_ONCE):
            some = progress.pending[first : first + _AT_ONCE]
            for name, (child, found) in zip(some, workers.map_on_cores(prepare, some), strict=True):
                progress.add(name, found if "failure" in found else workers.step(child) | found)
                child.stop()
    return progress.finish()


def summary(results: dict[str, Any]) -> str:
    """What compiling takes. A case with a slash in its name is in no mean."""
    keys = "compile_seconds", "peer_compile_seconds", "warm_seconds", "peer_warm_seconds"
    lines = [
        [x["case"], str(x["launches"]), *(f"{x[y]:.1f}" if x[y] else "" for y in keys)]
        + [f"{x['compile_bytes'] / 1e6:.0f}"]
        for x in results["rows"]
    ]
    titles = ["Case", "Launches", "Cold, s", "Inductor's", "Warm, s", "Inductor's", "Host MB"]
    rows, notes = [x for x in results["rows"] if "/" not in x["case"]], {}
    ratios = {
        "speed-up": [x["speedup"] for x in rows],
        "cold time over Inductor's": [x[keys[0]] / x[keys[1]] for x in rows if x[keys[1]]],
    }
    for title, found in ratios.items():
        if found:
            notes[f"{title}, in the geometric mean"] = f"{statistics.geometric_mean(found):.2f}"
    return with_notes(titles, lines, notes | results["failures"])
