"""Runs a suite, and reads and prints results."""

import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from ...files import Format, duration, markdown_table
from ...runtime import LaunchError
from ..catalogue import SUITES, module_of

RESULTS = Format("ptxgym-benchmark", 1)
_RESAMPLES = 2000
_EXTRAS = {  # columns that a suite may have
    "rule_speedup": ("By the rule", ".2f"),
    "peer_error": ("Its error", ".1g"),
    "tflops": ("TFLOP/s", ".3g"),
    "share_of_peak": ("Of peak", ".0%"),
    "peak_bytes": ("Peak bytes", ","),
    "peer_peak_bytes": ("Its peak", ","),
    "share_of_copy": ("Of a copy's bandwidth", ".0%"),
    "share_of_floor": ("Floor over ours", ".2f"),
    "compile_seconds": ("Compiling, s", ".2f"),
    "watts": ("Watts", ".0f"),
    "tile": ("Tile", ""),
    "estimated_speedup": ("Estimated", ".2f"),
    "outcome": ("Verdict", ""),
}


def commit() -> str | None:
    """The checkout's commit. A copy without git can name it in PTXGYM_COMMIT."""
    root = Path(__file__).parents[2]
    if "PTXGYM_COMMIT" in os.environ or not (root / ".git").exists():
        return os.environ.get("PTXGYM_COMMIT")
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return (
            subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip() or None
        )
    except OSError:
        return None


def run_suite(name: str, device: str | None = None, **options: Any) -> dict[str, Any]:
    """Runs a suite, and returns its device, commit and rows. Some suites have options."""
    device_name, rows, *more = module_of(name).run(device, **options)
    return {"device": device_name, "commit": commit(), "rows": rows} | dict(*more)


def within(tolerance: float, case: str, error: float) -> float:
    """Returns the error, unless it is too large or NaN."""
    if not error < tolerance:
        raise LaunchError(f"{case} is wrong by {error:.2g}, so it is not timed")
    return error


def row(
    case: str, seconds: float, peer: str, peer_seconds: float, error: float, **more: Any
) -> dict[str, Any]:
    times = {"seconds": seconds, "peer": peer, "peer_seconds": peer_seconds}
    return {"case": case, **times, "speedup": peer_seconds / seconds, "error": error, **more}


def against_the_best(case: str, times: dict[str, float], error: float, **more: Any) -> Any:
    """A row whose peer is the quickest of those beside "ours"."""
    peer = min((side for side in times if side != "ours"), key=times.__getitem__)
    return row(case, times["ours"], peer, times[peer], error, **more)


def interval(table: np.ndarray) -> np.ndarray:
    """The bootstrap's 95% interval for the mean of a table of [cases, seeds]."""
    rng = np.random.default_rng(0)
    cases, seeds = (rng.integers(count, size=(_RESAMPLES, count)) for count in table.shape)
    return np.percentile(table[cases[..., None], seeds[:, None]].mean((1, 2)), [2.5, 97.5])


def recorded(name: str) -> dict[str, Any]:
    """A suite's recorded results, which come with the package."""
    return RESULTS.read_json(Path(__file__).parents[1] / "results" / f"{name}.json")


def table(results: dict[str, Any]) -> str:
    """The rows in Markdown, as the docs show them."""
    extras = {key: x for key, x in _EXTRAS.items() if all(key in x for x in results["rows"])}
    titles = ["Case", "Ours", "Peer", "Its time", "Speed-up", "Our error"]
    titles += [title for title, _ in extras.values()]
    rows = []
    for x in results["rows"]:
        speedup = f"{x['speedup']:,.{2 if x['speedup'] < 100 else 0}f}"
        times = duration(x["seconds"]), x["peer"], duration(x["peer_seconds"])
        more = ("" if x[key] is None else format(x[key], way) for key, (_, way) in extras.items())
        rows.append([x["case"], *times, speedup, f"{x['error']:.1g}", *more])
    return markdown_table(titles, rows)


def with_notes(titles: list[str], lines: list[list[str]], notes: dict[str, Any]) -> str:
    """A summary's table, and a list below it."""
    listed = (f"- {subject}: {note}" for subject, note in notes.items())
    return "\n".join([markdown_table(titles, lines), "", *listed]).strip()


def report(name: str, results: dict[str, Any]) -> str:
    """A suite's rows, and its summary if it has one."""
    if not SUITES[name].has_summary:
        return table(results)
    return f"{table(results)}\n\n{module_of(name).summary(results)}"


def by_choice(results: dict[str, Any]) -> str:
    """Cases named `CASE/CHOICE` become a grid of speed-ups, with the best of each row in bold."""
    grid: dict[str, dict[str, float]] = {}
    for row in results["rows"]:
        case, _, choice = row["case"].partition("/")
        grid.setdefault(case, {})[choice] = row["speedup"]
    choices = list(
        dict.fromkeys(x for found in sorted(grid.values(), key=len)[::-1] for x in found)
    )
    rows = []
    for case, found in grid.items():
        cells = {name: f"{x:.2f}" for name, x in found.items()}
        best = max(found, key=found.__getitem__)
        cells[best] = f"**{cells[best]}**"
        rows.append([case, *(cells.get(name, "") for name in choices)])
    return markdown_table(["Case", *choices], rows)
