"""Runs a user's function as a task's reference, in a worker."""

import threading
from collections.abc import Sequence

import numpy as np

from ....grammar import Body
from ....grammar.lowering import apply_kernel
from ....grammar.ptx import PtxError
from ....runtime import Device, LaunchError
from ....runtime.isolated import Guarded, Isolated
from ..types import TaskError, WordType

_BLOCK, _TIME_LIMIT = 128, 20


class Runner:
    def __init__(self, name: str, body: Body, device: Device) -> None:
        self._name, self._body, self._lock = name, body, threading.Lock()
        self._worker, self._loaded_in = Isolated(device.location, _TIME_LIMIT), 0

    def words(self, inputs: Sequence[np.ndarray] | np.ndarray) -> list[np.ndarray]:
        count = len(inputs[0])
        arrays = [*inputs, *np.zeros((self._body.outputs, count), np.uint32)]
        if count:
            arguments = [*(Guarded(np.ascontiguousarray(x)) for x in arrays), count]
            with self._lock:
                self._load()
                try:
                    arrays = self._worker.launch(arguments, -(-count // _BLOCK), _BLOCK).arrays
                except LaunchError as error:
                    raise TaskError(
                        f"{self._name} fails on some inputs, which --range can leave out: {error}"
                    ) from None
        return arrays[len(inputs) :]

    def _load(self) -> None:
        self._worker.start()
        if self._loaded_in != self._worker.workers_started:
            try:
                self._worker.load(apply_kernel(self._body), "apply")
            except PtxError as error:
                raise TaskError(f"the PTX of {self._name} cannot run here: {error}") from None
            self._loaded_in = self._worker.workers_started

    def values(
        self, inputs: Sequence[WordType], outputs: Sequence[WordType], *values: np.ndarray
    ) -> list[np.ndarray]:
        words = self.words([type_.words(x) for type_, x in zip(inputs, values, strict=True)])
        return [type_.values(x) for type_, x in zip(outputs, words, strict=True)]
