"""Watches a reference while it is traced, for whatever could tell symbols from arrays.

A reference may catch an error and go on, or ask for a type. Then its trace shows a path that real
inputs need not take.
"""

import builtins
import dis
import functools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import numpy as np

from .terms import Unprovable

_HARMLESS = """abs all any bin bool bytes bytearray chr dict divmod enumerate filter float frozenset
hex int isinstance iter len list map max min next ord pow range reversed round set slice sorted str
sum super tuple zip""".split()
_UNMODELLED = {
    id(value): name
    for name, value in vars(builtins).items()
    if callable(value)
    and name not in _HARMLESS
    and not (isinstance(value, type) and issubclass(value, BaseException))
}
_TRUSTED = ("numpy", "z3", "ctypes", "importlib", "_frozen_importlib", __name__)
_STEPS_TO_REBIND = 2
_watch: ContextVar["Watch | None"] = ContextVar("watch", default=None)


@functools.lru_cache(256)
def _global_names(code: CodeType) -> set[str]:
    return {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}


class Watch:
    def __init__(self) -> None:
        self.causes: list[str] = []
        self._stale: Callable[[], object] = lambda: None
        self._steps = 0

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Raises `Unprovable` if anything happened that the trace does not show."""
        before, token = sys.gettrace(), _watch.set(self)
        sys.settrace(self._entered)
        try:
            with np.errstate(all="ignore"):
                return function(*arguments)
        except (Exception, SystemExit) as error:
            self._raised(error)
        finally:
            sys.settrace(before)
            _watch.reset(token)
            self._look_at_the_stale()
            if self.causes:
                raise Unprovable(self.causes[0]) from None

    def _raised(self, error: BaseException) -> None:
        plain = f"on symbols it raises {type(error).__name__}: {error}"
        self.causes.append(str(error) if isinstance(error, Unprovable) else plain)

    def _entered(self, frame: FrameType, *_: Any) -> Any:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_TRUSTED):
            return None
        if module.startswith(str(__package__)):
            frame.f_trace_lines = False
        else:
            frame.f_trace_opcodes = True
            names = _global_names(frame.f_code)
            values = [frame.f_globals.get(x, frame.f_builtins.get(x)) for x in names]
            for value in (*values, *frame.f_locals.values()):
                if id(value) in _UNMODELLED:
                    self.causes.append(f"there is no rule for Python's {_UNMODELLED[id(value)]}")
        return self._stepped

    def _stepped(self, _: FrameType, event: str, detail: Any) -> Any:
        if event == "exception" and detail[0] not in (StopIteration, GeneratorExit):
            self._raised(detail[1])
        elif event == "opcode":
            self._steps += 1
            if self._steps == _STEPS_TO_REBIND:
                self._look_at_the_stale()
        return self._stepped

    def _look_at_the_stale(self) -> None:
        if self._stale() is not None:
            self.causes.append(
                "it writes into an array that `np.zeros_like` or `copy` did not make"
            )

    def outdate(self, array: np.ndarray) -> None:
        self._look_at_the_stale()
        self._stale, self._steps = weakref.ref(array), 0
        if array.base is not None:  # Its memory outlives it.
            self._look_at_the_stale()


def outdated(array: np.ndarray) -> None:
    """An array of numbers cannot take symbols, so nothing may read this one again.

    That holds after `a += b` if the name was all that referred to it, for then the array is gone.
    """
    watch = _watch.get()
    assert watch
    watch.outdate(array)
