"""KernelBench's first two levels, against the better of eager PyTorch and Inductor.

Workers compile side by side, and take turns on the card. What is done is saved after each problem.
"""

import contextlib
import hashlib
import os
import queue
import re
import statistics
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..files import cache_folder, markdown_table
from ..runtime.children import Child
from ..runtime.device import usable_cores
from .suites import RESULTS

_MOST_WORKERS = 12  # Each keeps a context on the card.
_STARTING_SECONDS = 300
Outcome = dict[str, Any]  # a row, or a `failure`


def _order(case: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", case)))


def problems_in(folder: Path, only: Sequence[str] = ()) -> dict[str, Path]:
    """`folder` is the checkout, or the folder in it that holds the levels."""
    paths = (x for top in (folder, folder / "KernelBench") for x in top.glob("level[12]/*.py"))
    numbered = ((x, re.match(r"\d+", x.name)) for x in paths)
    found = {f"{x.parent.name}-{int(number[0])}": x for x, number in numbered if number}
    if not found:
        raise ValueError(f"{folder} has no problems such as KernelBench/level1/1_NAME.py")
    names = {case: {case, case.partition("-")[0]} for case in found}
    if unknown := set(only).difference(*names.values()):
        raise ValueError(f"{folder} has no {min(unknown)}: name cases as in {min(found)}")
    return {x: found[x] for x in sorted(found, key=_order) if not only or names[x] & set(only)}


class _Workers:
    def __init__(self, device: str, limit: float) -> None:
        self._device, self._limit, self._card = device, limit, threading.Lock()
        self._idle, self._all, self.is_stopped = queue.SimpleQueue[Child](), list[Child](), False

    def _reply(self, child: Child, request: dict[str, Any] | None, limit: float) -> Outcome:
        """A worker that has failed is stopped, since the card may refuse all its later work."""
        if request is not None:
            child.send(request)
        try:
            reply = child.replies.get(timeout=limit)
            found = reply[0] if reply else {"failure": f"it crashed: {child.last_words()}"}
        except queue.Empty:
            found = {"failure": f"it hung for {limit:g} s"}
        if "failure" in found:
            child.stop()
        return found

    def _worker(self) -> Child:
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        one_core = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # In a session of its own it does not hear Ctrl-C, which would count as a crash.
        child = Child(f"{__name__}_worker", self._device, env=one_core, start_new_session=True)
        self._all.append(child)
        if failure := self._reply(child, None, _STARTING_SECONDS).get("failure"):
            raise OSError(f"a worker cannot start: {failure}")
        return child

    def outcome(self, case: str, path: Path) -> Outcome:
        child, found = self._worker(), {}
        first = {"case": case, "path": str(path.resolve())}
        for request, turn in ((first, self._card), ({}, threading.Lock()), ({}, self._card)):
            with turn:
                if "failure" in (found := self._reply(child, request, self._limit)):
                    return found
        self._idle.put(child)
        return found

    def stop(self) -> None:
        self.is_stopped = True
        for child in self._all:
            child.process.kill()


def _progress_file(problems: dict[str, Path], *settings: Any) -> Path:
    """A run goes on only with the same problems, compiler and card."""
    key = repr((settings, [(case, path.read_bytes()) for case, path in problems.items()]))
    return cache_folder() / "kernelbench" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def run(
    device_name: str | None, folder: Path, only: Sequence[str] = (), limit: float = 300
) -> tuple[str, list[Outcome], dict[str, Any]]:
    if not 0 < limit < threading.TIMEOUT_MAX:
        raise ValueError(f"the limit must be a positive number of seconds, not {limit}")
    problems = problems_in(Path(folder), only)
    from ..nn_ptx.backend import problems as backend
    from ..nn_ptx.backend.programs import fingerprint

    device = backend.torch_device(device_name or "auto")
    name = backend.device_name(device)
    path = _progress_file(problems, name, fingerprint())
    saved = RESULTS.read_json(path) if path.exists() else {"rows": [], "failures": {}}
    rows, failures = saved["rows"], saved["failures"]
    done = {*failures, *(x["case"] for x in rows)}
    if done:
        print(f"ptxgym: going on after {len(done)} of {len(problems)} problems", file=sys.stderr)
    workers, saving = _Workers(str(device), limit), threading.Lock()

    def solve(case: str) -> None:
        found = workers.outcome(case, problems[case])
        with saving:
            if workers.is_stopped:
                return
            if "failure" in found:
                failures[case] = found["failure"]
            else:
                rows.append(found)
            RESULTS.write_json(path, {"device": name, "rows": rows, "failures": failures})
            news = found.get("failure") or f"{found['speedup']:.2f} times {found['peer']}"
            print(f"[{len(rows) + len(failures)}/{len(problems)}] {case}: {news}", file=sys.stderr)

    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS) if device.type == "cuda" else 1)
    try:
        list(pool.map(solve, [x for x in problems if x not in done]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        workers.stop()
    path.unlink()
    failures = {x: failures[x] for x in sorted(failures, key=_order)}
    return name, sorted(rows, key=lambda x: _order(x["case"])), {"failures": failures}


def summary(results: dict[str, Any]) -> str:
    """By level. The compiler's rules were tuned on the odd-numbered problems alone."""
    speedups = {_order(x["case"]): x["speedup"] for x in results["rows"]}
    by_rule = {_order(x["case"]): x["peer_seconds"] / x["rule_seconds"] for x in results["rows"]}
    cases, lines = [*speedups, *map(_order, results["failures"])], []
    for level in sorted({x for x, _ in cases}):
        for title, parities in {"all": (0, 1), "odd": (1,), "even": (0,)}.items():
            own = [x for x in cases if x[0] == level and x[1] % 2 in parities]
            right = [x for x in own if x in speedups]
            lines.append([str(level), title, f"{len(right)} of {len(own)}"])
            for found in ([y[x] for x in right] for y in (speedups, by_rule)):
                lines[-1] += [f"{statistics.geometric_mean(found):.2f}" if found else ""]
                lines[-1] += [str(sum(x > 1 for x in found))]
    titles = ["Level", "Problems", "Right", "Geometric mean", "Faster", "By the rule", "Faster"]
    table = markdown_table(titles, lines)
    failures = "\n".join(f"- {case}: {why}" for case, why in results["failures"].items())
    return f"{table}\n\n{failures}".strip()
