"""Shares one job among the calling thread and a pool."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


class Team:
    """Runs `work(0)` on the calling thread, and `work(1)` and so on wherever they start in time.

    Waking a thread can take longer than a small job does. So each member wakes two more and then
    sets to work, and a member that wakes after the caller has finished does nothing.
    """

    def __init__(self, pool: ThreadPoolExecutor, size: int) -> None:
        self._pool, self._size = pool, size
        self.stopping = False  # `work` must return soon once this is set.
        self._changed = threading.Condition()
        self._open, self._busy = True, 0
        self._errors: list[BaseException] = []

    def run(self, work: Callable[[int], None]) -> None:
        """Returns, or raises a member's error, only when no member is at work."""
        try:
            self._wake(0, work)
            work(0)
            self._close()
        except BaseException:
            self.stopping = True
            self._close()
            raise
        if self._errors:
            raise self._errors[0]

    def _wake(self, member: int, work: Callable[[int], None]) -> None:
        for other in range(2 * member + 1, min(2 * member + 3, self._size)):
            self._pool.submit(self._help, other, work)

    def _help(self, member: int, work: Callable[[int], None]) -> None:
        with self._changed:
            if not self._open:
                return
            self._busy += 1
        try:
            self._wake(member, work)
            work(member)
        except BaseException as error:
            self._errors.append(error)
            self.stopping = True
        finally:
            with self._changed:
                self._busy -= 1
                if not self._busy:
                    self._changed.notify()

    def _close(self) -> None:
        with self._changed:
            self._open = False
            while self._busy:
                self._changed.wait(0.1)  # Without a timeout, Windows would not see Ctrl-C.
