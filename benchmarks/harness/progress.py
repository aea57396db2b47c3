"""What a long suite has done so far. An interrupted run goes on when its command is repeated."""

import sys
import threading
from collections.abc import Collection, Sequence
from typing import Any

from ...envs.tasks.base import digest
from ...files import cache_folder
from ...runtime.checks import check_choice
from .results import RESULTS

Finished = tuple[str, list[dict[str, Any]], dict[str, Any]]  # as a suite's `run` returns it


def chosen(only: Sequence[str], cases: Collection[str]) -> list[str]:
    """The cases that `only` names, or else all."""
    for name in only:
        check_choice("case", name, cases)
    return list(dict.fromkeys(only or cases))


class Progress:
    """It goes on only with the same cases, settings, card and compiler."""

    def __init__(self, cases: Collection[str], device: str, *settings: Any) -> None:
        from ...nn_ptx.backend.programs import fingerprint

        self._cases, self._device, self._lock = list(cases), device, threading.Lock()
        key = repr((self._cases, device, settings, fingerprint())).encode()
        self._path = cache_folder() / "benchmarks" / f"{digest(key)}.json"
        saved = RESULTS.read_json(self._path) if self._path.exists() else {}
        self.rows = {x["case"]: x for x in saved.get("rows", ())}
        self._failures: dict[str, str] = saved.get("failures", {})
        self.pending = [x for x in cases if x not in self.rows and x not in self._failures]
        if done := len(cases) - len(self.pending):
            print(f"ptxgym: going on after {done} of {len(cases)} cases", file=sys.stderr)

    def add(self, case: str, found: dict[str, Any]) -> None:
        """A `failure`, or else fields that include the `case`."""
        with self._lock:
            if "failure" in found:
                self._failures[case] = found["failure"]
            else:
                self.rows[case] = found
            fields = {"rows": [*self.rows.values()], "failures": self._failures}
            RESULTS.write_json(self._path, {"device": self._device, **fields})
            news = found.get("failure", "done")
            if "speedup" in found:
                news = f"{found['speedup']:.2f} times {found['peer']}"
            done = len(self.rows) + len(self._failures)
            print(f"[{done}/{len(self._cases)}] {case}: {news}", file=sys.stderr)

    def finish(self, **more: Any) -> Finished:
        """The device, and the rows and failures in the order of the cases."""
        self._path.unlink(missing_ok=True)
        failures = {x: self._failures[x] for x in self._cases if x in self._failures}
        rows = [self.rows[x] for x in self._cases if x in self.rows]
        return self._device, rows, {"failures": failures, **more}
