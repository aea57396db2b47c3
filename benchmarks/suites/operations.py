"""Single operations, against the better of eager PyTorch and Inductor, each in a CUDA graph.

Workers compile and check all cases side by side, and afterwards take turns on the card.
"""

import statistics
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...runtime.children import Child
from ...runtime.device import usable_cores
from ..harness.progress import Finished
from ..harness.results import table, with_notes
from ..harness.workers import Outcome, Workers

if TYPE_CHECKING:
    from ..cases.operations import Maker

_MOST_WORKERS, _MOST_CHECKS = 16, 2  # A reference in float64 may take a fifth of the card.
FIXED = "fixed"


def groups(seed: int) -> dict[str, dict[str, "Maker"]]:
    from ..cases import attention, layers, operations

    return {
        FIXED: operations.CASES,
        "layers": layers.drawn(seed),
        "attention": attention.drawn_cases(seed),
    }


def _chosen(only: Sequence[str], seed: int) -> dict[str, str]:
    """Each case's group."""
    every = {name: group for group, cases in groups(seed).items() for name in cases}
    if unknown := set(only).difference(every, every.values()):
        known = ", ".join([*groups(seed), *groups(seed)[FIXED]])
        raise ValueError(f"there is no case {min(unknown)}: use {known}")
    return {name: group for name, group in every.items() if not only or {name, group} & {*only}}


def run(
    device_name: str | None, only: Sequence[str] = (), limit: float = 600, seed: int = 0
) -> Finished:
    chosen = _chosen(only, seed)
    checking = threading.Semaphore(_MOST_CHECKS)

    def prepare(name: str) -> tuple[Child, Outcome]:
        child = workers.of_this_thread()
        found = workers.step(child, group=chosen[name], name=name, seed=seed)
        if "failure" not in found:
            with checking:
                found = workers.step(child)
        return child, found

    with Workers(__name__, device_name, limit, chosen, seed) as workers:
        if workers.device.type != "cuda":
            raise ValueError("operations needs a GPU: its cases are too large for the CPU device")
        progress, pending = workers.progress, workers.progress.pending
        while pending:  # A worker that dies takes its ready cases along, so those start again.
            ready = workers.map(prepare, pending, min(usable_cores(), _MOST_WORKERS))
            names, pending = pending, []
            for name, (child, found) in zip(names, ready, strict=True):
                if "failure" in found or "refusal" in found:
                    progress.add(name, {"failure": found.get("failure") or found["refusal"]})
                elif child.is_alive:
                    progress.add(name, workers.step(child, name=name) | {"group": chosen[name]})
                else:
                    pending.append(name)
    return progress.finish(seed=seed)


def summary(results: dict[str, Any]) -> str:
    """By group. A case that was left to PyTorch is in no mean."""
    lines = []
    for group in dict.fromkeys(row["group"] for row in results["rows"]):
        rows = [row for row in results["rows"] if row["group"] == group and not row["help"]]
        if speedups := [row["speedup"] for row in rows]:
            figures = statistics.geometric_mean(speedups), min(speedups)
            faster = sum(speedup > 1 for speedup in speedups)
            lines.append([group, str(len(rows)), *(f"{x:.2f}" for x in figures), str(faster)])
    titles = ["Cases", "Count", "Geometric mean", "Least", "Faster"]
    helped = {x["case"]: f"left to PyTorch: {x['help']}" for x in results["rows"] if x["help"]}
    return with_notes(titles, lines, helped | results["failures"])


def without_drawn_rows(results: dict[str, Any]) -> str:
    """As the manual shows it."""
    fixed = [row for row in results["rows"] if row["group"] == FIXED]
    return f"{table(results | {'rows': fixed})}\n\n{summary(results)}"
