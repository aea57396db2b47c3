"""Says what is happening, if it takes long enough for a user to wonder."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def announced(what: str, show: bool = True, after: float = 1.5) -> Iterator[None]:
    timer = threading.Timer(after, lambda: print(f"ptxgym: {what}", file=sys.stderr, flush=True))
    if show:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
