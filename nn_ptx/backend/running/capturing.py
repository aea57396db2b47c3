"""Captures a call that launches hand-written kernels, which takes milliseconds of Python to plan.

Its tensors are copied in and out, so all captures on a stream can share one pool of memory.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...tensors import captured
from ..settings import without_modes
from ..trees import tensor_at

_lock = threading.Lock()  # Threads on one stream share its pool.
_captures = defaultdict[Any, weakref.WeakSet["_Capture"]](weakref.WeakSet)  # by stream


def _unowned(x: Any) -> Any:
    """The same memory, which goes back to the pool for later captures."""
    if not isinstance(x, Tensor):
        return x
    return tensor_at(x.data_ptr(), x.nbytes, x.device, x.dtype, x.shape, x.stride())


class _Capture:
    def __init__(self, function: Callable[..., Tensor], arguments: Any, stream: Any) -> None:
        made = []

        def work() -> None:
            made.extend(torch.empty_like(x) if isinstance(x, Tensor) else x for x in arguments)
            made.append(function(*made))

        earlier = next(iter(_captures[stream]), None)
        self.pool = earlier.pool if earlier else torch.cuda.graph_pool_handle()
        self._replay = captured(str(stream.device), work, warm_up=False, pool=self.pool)
        *self._arguments, self._result = map(_unowned, made)
        _captures[stream].add(self)

    def __call__(self, arguments: Any) -> Tensor:
        for own, given in zip(self._arguments, arguments, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
        self._replay()
        return self._result.clone()


def capturing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For dense tensors, with the same layouts and the same other arguments in each call."""
    by_stream: dict[Any, _Capture | None] = {}

    def call(*arguments: Any) -> Tensor:
        stream = torch.cuda.current_stream(arguments[0].device)
        if stream not in by_stream or torch.cuda.is_current_stream_capturing():
            by_stream.setdefault(stream, None)
            return function(*arguments)
        with _lock, without_modes():
            capture = by_stream[stream] or _Capture(function, arguments, stream)
            by_stream[stream] = capture
            return capture(arguments)

    return call
