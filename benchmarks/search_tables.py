"""The docs' tables about the search, from its recorded results."""

import statistics
from collections.abc import Callable
from typing import Any

from ..agents.train.report import credited
from ..envs import SUITES
from ..files import markdown_table
from .gallery import gallery
from .harness.results import recorded
from .peers.experts import EXPERTS
from .search import ABLATIONS, AGENTS, SCORES
from .suites.discovery import geometric_mean

Row = dict[str, Any]
_MEASURED = {row["task"] for row in recorded("search")["rows"]}
_SUITE_OF = {x.name: suite for suite in SUITES for x in SUITES[suite] if x.name in _MEASURED}


def _runs(trial: str, **wanted: Any) -> list[Row]:
    rows = (x | {"suite": _SUITE_OF[x["task"]]} for x in recorded("search")["rows"])
    return [x for x in rows if x["trial"] == trial and wanted.items() <= x.items()]


def _times(runs: list[Row]) -> list[float]:
    return [run["seconds_to_solve"] for run in runs if run["solved"]]


def _summary(trials: dict[str, int]) -> str:
    """Each trial has its number of seeds."""
    rows = []
    for trial, seeds in trials.items():
        counts = [
            ", ".join(str(len(_times(_runs(trial, seed=seed, **only)))) for seed in range(seeds))
            for only in (*({"suite": suite} for suite in SUITES), {})
        ]
        runs = [run for run in _runs(trial) if run["seed"] < seeds]
        share = statistics.mean(run["cores"] for run in runs if not run["solved"])
        times = f"{statistics.median(_times(runs)):.1f} s", f"{statistics.mean(_times(runs)):.1f} s"
        rows.append([f"`{trial}`", *counts, *times, f"{share:.2f}"])
    suites = (f"{suite} ({list(_SUITE_OF.values()).count(suite)})" for suite in SUITES)
    return markdown_table(["", *suites, f"All ({len(_SUITE_OF)})", "Median", "Mean", "Core"], rows)


def _scores() -> str:
    rows = []
    for suite, seconds in SCORES.seconds.items():
        runs = _runs("scores", suite=suite)
        proved = sum(run["evidence"] == "proved" for run in runs)
        missed = ", ".join(run["task"] for run in runs if not run["solved"]) or "none"
        solved, slowest = f"{len(_times(runs))} of {len(runs)}", f"{max(_times(runs)):.1f} s"
        rows.append([suite, f"{seconds} s", solved, proved, slowest, missed])
    head = ["Suite", "Budget a task", "Solved", "Proved", "Slowest to solve", "Not solved"]
    return (
        f"{recorded('search')['device']}, {SCORES.threads} threads:\n\n{markdown_table(head, rows)}"
    )


def _race() -> str:
    results, rows = recorded("discovery"), []
    cases = {row["case"]: row for row in results["rows"]}
    for task, row in ((task, cases[task]) for task in _SUITE_OF if task in cases):
        ours, peer = row["details"]["ours"], row["details"]["peer"]
        expert = cases[f"{task}/expert"] if task in EXPERTS else None
        gains = [peer[x]["seconds"] / ours[x]["seconds"] for x in ("latency", "memory_bound")]
        speedup = f"**{row['speedup']:.2f}**" + " f" * ("fast" in row["peer"])
        cells = [task, f"{1e12 * row['seconds']:.3f}", speedup, *(f"{x:.2f}" for x in gains)]
        cells.append(f"{1e12 * ours['memory_bound']['seconds']:.1f}")
        errors = (x["max_error"] for x in (ours, peer))
        cells += ["wrong" if error is None else f"{error:.1g}" for error in errors]
        cells.append(f"{row['peer_seconds'] / expert['peer_seconds']:.2f}" if expert else "")
        rows.append([*cells, f"{expert['details']['peer']['max_error']:.1g}" if expert else ""])
    head = ["Task", "Ours, ps", "Speed-up", "In latency", "Bound by memory", "Ours there, ps"]
    head += ["Our error", "nvcc's", "Expert's speed-up", "Expert's error"]
    groups = (("activations", "quant"), *((suite,) for suite in SUITES))
    means = (f"{' and '.join(x)} {geometric_mean(results['rows'], *x):.2f}" for x in groups)
    return (
        f"{results['device']}. Geometric means: {', '.join(means)}.\n\n{markdown_table(head, rows)}"
    )


def _gallery() -> str:
    sections = []
    for task, entry in gallery().items():
        heading = f"### {task}\n\n`{entry['command']}` ({entry['evidence']})"
        sections.append(f"{heading}\n\n```\n{credited(entry['sass'], entry['authors'])}```")
    return "\n\n".join(sections)


TABLES: dict[str, Callable[[], str]] = {
    "search": lambda: _summary({name: trial.seeds for name, trial in AGENTS.items()}),
    "ablations": lambda: _summary(dict.fromkeys(["ppo", *ABLATIONS], 1)),
    "scores": _scores,
    "discovery": _race,
    "gallery": _gallery,
}
