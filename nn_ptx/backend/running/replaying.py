"""Replays a program's launches as a CUDA graph, which saves the host's time for each kernel.

A graph holds addresses. An input that stays where it is, such as a weight, is read there. One that
keeps moving is copied into a buffer of the graph's. Results are copied out, so that no later
call overwrites them. What is saved for the backward pass is only lent: while any of it is in use,
calls do without the graph.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...tensors import captured
from ..settings import without_modes
from ..trees import flattened, whole_storage
from .host import stream_getter, view_of

Run = Callable[[list[Any]], list[Any]]


class _Result(NamedTuple):
    """A tensor, as a view of one of the inputs, or of an array that the graph owns."""

    base: int | Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _start(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _recorded(device: str, run: Run, inputs: list[Any]) -> tuple[Callable[[], None], list[Any]]:
    results: list[Any] = []
    return captured(device, lambda: results.extend(run(list(inputs))), warm_up=False), results


def _clones(arrays: list[Tensor]) -> list[Tensor]:
    """In one launch, since a backward pass has hundreds of results."""
    if len(arrays) <= 1:
        return [*map(Tensor.clone, arrays)]
    clones = [*map(torch.empty_like, arrays)]
    torch._foreach_copy_(clones, arrays)  # pyright: ignore[reportPrivateImportUsage]
    return clones


class _Graph:
    def __init__(
        self,
        device: str,
        run: Run,
        inputs: list[Any],
        moving: Collection[int],
        num_user_outputs: int | None,
    ) -> None:
        self._buffers = {n: torch.empty_like(flattened(inputs[n])) for n in moving}
        given = [
            self._buffers[n].as_strided(x.shape, x.stride()) if n in moving else x
            for n, x in enumerate(inputs)
        ]
        self._replay, results = _recorded(device, run, given)
        owners = {_start(x): n for n, x in enumerate(given) if isinstance(x, Tensor) and x.numel()}
        arrays: dict[int, Tensor] = {}

        def described(x: Tensor) -> _Result:
            offset = int(x.storage_offset())
            if (n := owners.get(_start(x))) is not None:
                return _Result(n, x.shape, x.stride(), offset - int(given[n].storage_offset()))
            whole = whole_storage(x)
            base = arrays.setdefault(_start(x), whole) if x.numel() else whole
            return _Result(base, x.shape, x.stride(), offset)

        self._results = [described(x) if isinstance(x, Tensor) else x for x in results]
        copied = {_start(x) for x in results[:num_user_outputs] if isinstance(x, Tensor)}
        self._lent = {x: x.untyped_storage() for start, x in arrays.items() if start not in copied}
        bases = dict.fromkeys(x.base for x in self._results if isinstance(x, _Result))
        self._copied = [x for x in bases if isinstance(x, Tensor) and x not in self._lent]
        self._own_uses: list[int] = []

    def _uses(self) -> list[int]:
        return [torch._C._storage_Use_Count(x._cdata) for x in self._lent.values()]

    @property
    def is_free(self) -> bool:
        """Whether all that it has lent is back."""
        return self._uses() == self._own_uses

    def __call__(self, inputs: list[Any], changed: Collection[int]) -> list[Any]:
        self._own_uses = self._own_uses or self._uses()
        for n, buffer in self._buffers.items():
            buffer.copy_(flattened(inputs[n]))
        self._replay()
        for n in self._buffers.keys() & changed:
            inputs[n].detach().copy_(
                self._buffers[n].as_strided(inputs[n].shape, inputs[n].stride())
            )
        copies = dict(zip(self._copied, _clones(self._copied), strict=True))

        def result(x: _Result) -> Tensor:
            base = copies.get(x.base, x.base) if isinstance(x.base, Tensor) else inputs[x.base]
            return view_of(base, x.shape, x.strides, x.offset)

        return [result(x) if isinstance(x, _Result) else x for x in self._results]


class _OnOneStream:
    """The first call launches the kernels one by one, and shows where the inputs lie."""

    def __init__(self, addresses: list[int]) -> None:
        self.addresses = addresses
        self.moves = Counter[int]()
        self.moving = set[int]()
        self.graph: _Graph | None = None


class Replayed:
    """Takes the place of `run`. `changed` are the positions of the inputs that it writes to.

    The caller sees the first `num_user_outputs` results. An input is copied once it has moved
    more than `max_rerecords` times.
    """

    def __init__(
        self,
        run: Run,
        device: str,
        changed: Collection[int],
        num_user_outputs: int | None,
        max_rerecords: int,
    ) -> None:
        self.launch, self._device, self._changed = run, device, changed
        self._num_user_outputs, self._max_rerecords = num_user_outputs, max_rerecords
        self._stream = stream_getter(device)
        self._streams = dict[int, _OnOneStream]()
        self._lock = threading.Lock()  # Threads on one stream share the graph's buffers.

    def __call__(self, inputs: list[Any], addresses: list[int] | None = None) -> list[Any]:
        """A caller that has the inputs' addresses saves it the time to find them."""
        addresses = addresses or [x.data_ptr() if isinstance(x, Tensor) else 0 for x in inputs]
        if self._device != "cpu" and torch.cuda.is_current_stream_capturing():
            return self.launch(inputs)
        with self._lock:
            if (own := self._streams.get(self._stream())) is None:
                self._streams[self._stream()] = _OnOneStream(addresses)
                return self.launch(inputs)
            if own.graph and not own.graph.is_free:
                return self.launch(inputs)
            for n in own.moving:
                own.addresses[n] = addresses[n]
            if addresses != own.addresses or own.graph is None:
                own.moves.update(n for n, x in enumerate(addresses) if x != own.addresses[n])
                own.moving = {n for n, count in own.moves.items() if count > self._max_rerecords}
                own.addresses, own.graph = addresses, None
                with without_modes():  # Arrays made in inference mode could not be used outside.
                    own.graph = _Graph(
                        self._device, self.launch, inputs, own.moving, self._num_user_outputs
                    )
            results = own.graph(inputs, self._changed)
        inputs.clear()
        return results
