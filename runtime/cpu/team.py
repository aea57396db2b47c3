"""Shares one launch among the calling thread and a pool."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from .jit import support
from .native.context import PREFIX
from .native.layout import Seat, SeatState, Worker

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p)
CarryOn = Callable[[int, int], None]  # takes a member, and how its first slice ended


def _yield_core() -> ctypes.c_void_p:
    library, name = (
        ("kernel32", "SwitchToThread") if sys.platform == "win32" else (None, "sched_yield")
    )
    return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p)


class Team:
    """Member 0 is the calling thread, and the others join a launch if they come in time.

    Waking a thread can take longer than a small launch does. So each member that wakes calls two
    more, and after its work it stands by for a millisecond, in native code.
    """

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._seats = (Seat * len(workers))(*(Seat(ctypes.addressof(x)) for x in workers))
        self._offer, self._withdraw, self._stand_by = (
            _SIGNATURE(support().symbols[PREFIX + x]) for x in ("offer", "withdraw", "stand_by")
        )
        self._pool = ThreadPoolExecutor(max(1, len(workers) - 1), "ptxgym-cpu")
        self._yield, self._lock = _yield_core(), threading.Lock()
        self._away, self._size = set(range(1, len(workers))), 1
        self._carry_on: CarryOn | None = None
        self._errors: list[BaseException] = []
        self.stopping = False  # Work must return soon once this is set.

    def run(self, size: int, own_work: Callable[[], None], carry_on: CarryOn) -> None:
        """Returns, or raises a member's error, only when no member is at work."""
        self._size, self._carry_on, self._errors, self.stopping = size, carry_on, [], False
        try:
            self._offer(self._seats, size, None)
            self._call_two()
            own_work()
            self._close()
        except BaseException:
            self.stopping = True
            self._close()
            raise
        if self._errors:
            raise self._errors[0]

    def _call_two(self) -> None:
        with self._lock:
            called = [x for x in sorted(self._away)[:2] if x < self._size]
            self._away.difference_update(called)
        for member in called:
            self._pool.submit(self._help, member)

    def _help(self, member: int) -> None:
        self._call_two()
        while True:
            if status := self._stand_by(self._seats, member, self._yield):
                try:
                    assert self._carry_on
                    self._carry_on(member, status)
                except BaseException as error:
                    self._errors.append(error)
                    self.stopping = True
                continue
            with self._lock:
                if self._seats[member].state != SeatState.OFFERED:
                    self._away.add(member)
                    return

    def _close(self) -> None:
        while self._withdraw(self._seats, self._size, self._yield):
            time.sleep(2e-4)
        self._carry_on = None
