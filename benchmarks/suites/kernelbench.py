"""KernelBench's first three levels, against the better of eager PyTorch and Inductor.

Workers compile side by side, and take turns on the card.
"""

import contextlib
import re
import statistics
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...runtime.device import usable_cores
from ..harness.progress import Finished
from ..harness.results import with_notes
from ..harness.workers import Outcome, Workers

_MOST_WORKERS = 16  # Each keeps a context on the card.
_HELPED = "level3"  # A whole network that cannot be compiled strictly may get PyTorch's help.
_CONSTANT = {"level2-23", "level2-80", "level2-83"}  # Their results do not depend on their inputs.


def level_and_number(case: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", case)))


def problems_in(folder: Path, only: Sequence[str] = ()) -> dict[str, Path]:
    """`folder` is the checkout, or the folder in it that holds the levels."""
    paths = (x for top in (folder, folder / "KernelBench") for x in top.glob("level[123]/*.py"))
    numbered = ((x, re.match(r"\d+", x.name)) for x in paths)
    found = {f"{x.parent.name}-{int(number[0])}": x for x, number in numbered if number}
    if not found:
        raise ValueError(f"{folder} has no problems such as KernelBench/level1/1_NAME.py")
    names = {case: {case, case.partition("-")[0]} for case in found}
    if unknown := set(only).difference(*names.values()):
        raise ValueError(f"{folder} has no {min(unknown)}: name cases as in {min(found)}")
    cases = sorted(found.keys() - _CONSTANT, key=level_and_number)
    return {x: found[x] for x in cases if not only or names[x] & set(only)}


def _outcome(workers: Workers, card: threading.Lock, case: str, path: Path) -> Outcome:
    child = workers.of_this_thread()
    first = {"case": case, "path": str(path.resolve()), "may_help": case.startswith(_HELPED)}
    found: Outcome = {}
    for fields, turn in ((first, card), ({}, contextlib.nullcontext()), ({}, card)):
        with turn:
            if "failure" in (found := workers.step(child, **fields)):
                break
    return found


def run(
    device_name: str | None,
    folder: Path | None = None,
    only: Sequence[str] = (),
    limit: float = 600,
) -> Finished:
    if folder is None:
        raise ValueError("kernelbench needs DIR, a checkout of ScalingIntelligence/KernelBench")
    problems = problems_in(Path(folder), only)
    sources, card = [x.read_bytes() for x in problems.values()], threading.Lock()

    def solve(case: str) -> None:
        found = _outcome(workers, card, case, problems[case])
        if not workers.is_stopped:
            workers.progress.add(case, found)

    with Workers(__name__, device_name, limit, problems, sources) as workers:
        count = min(usable_cores(), _MOST_WORKERS) if workers.device.type == "cuda" else 1
        workers.map(solve, workers.progress.pending, count)
    return workers.progress.finish(tf32=True)


def summary(results: dict[str, Any]) -> str:
    """By level, of what is right strictly. The rule was tuned on odd-numbered problems alone."""
    helped = {x["case"]: x["help"] for x in results["rows"] if x.get("help")}
    rows = {level_and_number(x["case"]): x for x in results["rows"] if x["case"] not in helped}
    speedups = {key: x["speedup"] for key, x in rows.items()}
    columns, titles = [speedups], ["Level", "Problems", "Right", "Geometric mean", "Faster"]
    if all("rule_seconds" in x for x in rows.values()):
        columns += [{key: x["peer_seconds"] / x["rule_seconds"] for key, x in rows.items()}]
        titles += ["By the rule", "Faster"]
    cases, lines = [*rows, *map(level_and_number, (*helped, *results["failures"]))], []
    for level in sorted({x for x, _ in cases}):
        for title, parities in {"all": (0, 1), "odd": (1,), "even": (0,)}.items():
            own = [x for x in cases if x[0] == level and x[1] % 2 in parities]
            right = [x for x in own if x in speedups]
            lines.append([str(level), title, f"{len(right)} of {len(own)}"])
            for found in ([y[x] for x in right] for y in columns):
                lines[-1] += [f"{statistics.geometric_mean(found):.2f}" if found else ""]
                lines[-1] += [str(sum(x > 1 for x in found))]
    notes = {x: f"right with PyTorch's help: {why}" for x, why in helped.items()}
    alike = defaultdict[str, list[str]](list)
    for case, note in (notes | results["failures"]).items():
        alike[note.partition(". ")[0]].append(case)  # PyTorch's errors go on for a paragraph.
    return with_notes(titles, lines, {", ".join(cases): note for note, cases in alike.items()})
