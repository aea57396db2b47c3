"""A line on the terminal while a long compile goes on."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS, _TICK_SECONDS = 3.0, 0.5
_PAUSE_SECONDS = 10.0  # Stages that follow each other sooner count as one compile.


class _Line:
    def __init__(self) -> None:
        self._start, self._end = 0.0, -math.inf
        self._lock = threading.Lock()

    def _tick(self, what: str, done: threading.Event) -> None:
        is_shown = False
        while not done.wait(_TICK_SECONDS):
            if (seconds := time.monotonic() - self._start) > _QUIET_SECONDS:
                is_shown = True
                text = f"ptxgym: compiling for {seconds:.0f} s: {what}"
                print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        if is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def stage(self, what: str) -> Iterator[None]:
        """While one stage has the line, others show nothing."""
        if not (sys.stderr and sys.stderr.isatty() and self._lock.acquire(blocking=False)):
            yield
            return
        if time.monotonic() - self._end > _PAUSE_SECONDS:
            self._start = time.monotonic()
        ticker = threading.Thread(target=self._tick, args=(what, done := threading.Event()))
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
            self._end = time.monotonic()
            self._lock.release()


stage = _Line().stage
