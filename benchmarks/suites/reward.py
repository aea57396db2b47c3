"""The reward's estimates of speed against a GPU's times, and how fast answers are scored.

A GPU times every answer again. Without one, the times are those that were recorded.
`python -m ptxgym.benchmarks.suites.reward` prints the weights that fit the recorded times.
"""

import contextlib
import itertools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

from ...envs.checking.kernel_verifier import FAILURES
from ...envs.rewards.estimating import Profile, profile_of
from ...envs.rewards.h100 import Weights
from ...envs.rewards.judge import Judge, rounds_for, smaller_sizes
from ...envs.rewards.pool import Pool, local_judges
from ...files import markdown_table
from ...runtime import Device, open_device
from ...runtime.device import usable_cores
from ..cases.answers import CASES, FITTED, answers, problem
from ..harness.progress import Finished, chosen
from ..harness.results import recorded, row

_LEVEL, _PRIOR, _STEPS = 0.4, 0.15, 30  # How much absolute times and the present weights count.


def measured(
    device: Device, names: Sequence[str], card: contextlib.AbstractContextManager[Any]
) -> Iterator[tuple[str, float | str]]:
    """Each answer's seconds, or why it has none. It holds the lock `card` while it times one."""
    from ...envs.rewards.measuring import Racetrack

    with contextlib.closing(Judge(device, 60)) as judge:
        verifier = judge.verifier
        verifier.start()
        for name in names:
            verifier.task = task = problem(name)
            track = Racetrack(task, device, smaller_sizes(task)[-1])
            for label, text in answers(name).items():
                try:
                    program = verifier.read(text).at(task.sizes)
                    verifier.worker.load(program.ptx, *program.entries)
                    with card:
                        outcome = track.seconds(verifier.worker, program)
                except FAILURES as error:
                    outcome = str(error)
                yield f"{name}/{label}", outcome


def _measured_times(device: Device, names: Sequence[str]) -> dict[str, float | str]:
    """The answers compile side by side."""
    card, count = threading.Lock(), min(usable_cores(), len(names), 8)
    parts = [measured(device, names[first::count], card) for first in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return dict(itertools.chain(*threads.map(list, parts)))


def _recorded_times() -> dict[str, Any]:
    return {x["case"]: x["seconds"] for x in recorded("reward")["rows"]}


def run(device_name: str | None, only: Sequence[str] = ()) -> Finished:
    names, device = chosen(only, CASES), open_device(device_name or "auto")
    times = _measured_times(device, names) if device.is_gpu else _recorded_times()
    cases = {
        f"{x}/{label}": (problem(x), text) for x in names for label, text in answers(x).items()
    }
    # An empty cache makes every answer a new one.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, PTXGYM_CACHE=cache):
        pool, start = Pool(judges := local_judges("cpu")), time.monotonic()
        verdicts = pool.verdicts(*zip(*cases.values(), strict=True))
        rate = len(cases) / (time.monotonic() - start)
        for judge in judges:
            judge.close()
    rows, failures = [], {}
    for case, verdict in zip(cases, verdicts, strict=True):
        seconds = times.get(case)
        if isinstance(seconds, str) or not (verdict.speed and verdict.evidence):
            failures[case] = verdict.reason or seconds
        elif seconds:
            error = verdict.evidence.relative_error
            rows.append(row(case, seconds, "its estimate", verdict.speed.seconds, error))
    scoring = {"answers_a_second": rate, "cores": len(judges), "processor": judges[0].device.name}
    card = device.name if device.is_gpu else recorded("reward")["device"]
    return card, rows, scoring | {"answers": len(cases), "failures": failures}


def _by_problem(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    problems: dict[str, list[dict[str, Any]]] = {}
    for x in rows:
        problems.setdefault(x["case"].partition("/")[0], []).append(x)
    return problems


def rank_correlation(rows: list[dict[str, Any]]) -> float:
    """Spearman's, of the times and their estimates."""
    columns = (np.array([x[key] for x in rows]) for key in ("seconds", "peer_seconds"))
    ranks = [(x[:, None] > x).sum(1) + (x[:, None] == x).sum(1) / 2 for x in columns]
    return float(np.corrcoef(ranks)[0, 1])


def summary(results: dict[str, Any]) -> str:
    lines = []
    for title, is_fitted in (("Held out", False), ("Fitted", True)):
        problems = {
            x: y for x, y in _by_problem(results["rows"]).items() if (x in FITTED) == is_fitted
        }
        if scores := {name: rank_correlation(rows) for name, rows in problems.items()}:
            misses = [
                max(x["speedup"], 1 / x["speedup"]) for rows in problems.values() for x in rows
            ]
            worst = min(scores, key=scores.__getitem__)
            cells = f"{statistics.mean(scores.values()):.2f}", f"{scores[worst]:.2f} ({worst})"
            error = f"{statistics.median(misses):.2f}"
            lines.append([title, str(len(scores)), str(len(misses)), *cells, error])
    titles = ["", "Problems", "Right kernels", "Mean rank correlation", "The least"]
    titles.append("Median factor of error")
    right = results["answers"] - len(results["failures"])
    rate = (
        f"{right} of {results['answers']} answers are right, and {len(results['rows'])} of them "
        "have a time. "
        f"{results['answers_a_second']:.1f} new answers are scored in a second, on "
        f"{results['cores']} cores of {results['processor']}."
    )
    failures = (f"- {case}: {why}" for case, why in results["failures"].items())
    return "\n".join([markdown_table(titles, lines), "", rate, *failures])


def profiles(names: Sequence[str]) -> dict[str, Profile]:
    found = {}
    with contextlib.closing(Judge("cpu")) as judge:
        verifier = judge.verifier
        for name in names:
            verifier.task = problem(name)
            for label, text in answers(name).items():
                last = rounds_for(verifier.task, answer := verifier.read(text))[-1]
                verifier.verify(answer, [last])
                found[f"{name}/{label}"] = profile_of(verifier, answer, last.sizes)
    return found


def fitted(counted: dict[str, Profile], times: dict[str, float]) -> Weights:
    """By Gauss-Newton on logarithms. Errors that a whole problem shares count for less."""
    cases = [x for x in counted if x in times]
    problems = np.array([x.partition("/")[0] for x in cases])
    same = problems[:, None] == problems
    logs = start = np.log(Weights())

    def residuals(logs: np.ndarray) -> np.ndarray:
        weights = Weights(*np.exp(logs).tolist())
        errors = np.log([counted[x].seconds(weights) / times[x] for x in cases])
        return np.r_[errors - (1 - _LEVEL) * (same @ errors) / same.sum(1), _PRIOR * (logs - start)]

    for _ in range(_STEPS):
        now = residuals(logs)
        slopes = np.array(
            [(residuals(logs + step) - now) / 1e-4 for step in 1e-4 * np.eye(len(logs))]
        )
        logs = logs - np.linalg.lstsq(slopes.T, now)[0].clip(-1, 1) / 2
    return Weights(*(float(f"{x:.3g}") for x in np.exp(logs)))


if __name__ == "__main__":
    print(fitted(profiles(list(FITTED)), _recorded_times()))
