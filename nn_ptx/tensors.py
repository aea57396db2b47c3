"""Launches on PyTorch's tensors: its memory, without copies, and in order with its stream."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..ptx_kernels.launching import Launches, shared_device
from ..runtime import Device, DeviceArray, DeviceError

FLOATS = (torch.float16, torch.float32, torch.float64)


def reachable_by_torch(device: Device) -> Device:
    if device.is_gpu and not torch.cuda.is_available():
        raise DeviceError("this build of PyTorch has no CUDA: install one that has, or use the CPU")
    return device


class _Pauses:
    """Python's garbage collector stays off until the last thread has left its pause."""

    def __init__(self) -> None:
        self._lock, self._count, self._was_enabled = threading.Lock(), 0, True

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._count:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._count += 1
        try:
            yield
        finally:
            with self._lock:
                self._count -= 1
                if self._was_enabled and not self._count:
                    gc.enable()


without_collection = _Pauses()


def captured(
    location: str, work: Callable[[], Any], warm_up: bool = True, pool: Any = None
) -> Callable[[], None]:
    """Replays work on PyTorch's stream as a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(location)
    torch.cuda.synchronize(location)
    if warm_up:
        with torch.cuda.stream(stream):
            work()
    is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    with (
        without_collection(),  # Freeing device memory or an old graph would spoil a capture.
        torch.inference_mode(False),  # Each replay changes the generator's tensors in place.
        torch.cuda.graph(graph, pool, stream, "thread_local"),
        torch.inference_mode(is_inference),
        torch.set_grad_enabled(has_gradients),
    ):
        work()
    return graph.replay


class Call:
    """Collects one operation's launches, on the device of a tensor."""

    def __init__(self, x: torch.Tensor) -> None:
        if not isinstance(x, torch.Tensor) or x.dtype not in FLOATS:
            found = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"the input must be a float16, float32 or float64 tensor, not {found}")
        if x.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the input is on {x.device}, and PTX runs on cpu and cuda")
        self._place, self.device = x.device, shared_device(str(x.device))
        self.launches = Launches(self._allocate)

    def _allocate(self, device: Device, size: int, zeroed: bool) -> DeviceArray:
        make = torch.zeros if zeroed else torch.empty
        return device.share(make(size, dtype=torch.uint8, device=self._place), wait=False)

    def array(self, tensor: torch.Tensor | None) -> Any:
        """PyTorch makes a dense copy of a tensor that has gaps or is out of order."""
        if tensor is None:
            return None
        if tensor.device != self._place:
            raise ValueError(
                f"the input is on {self._place}, and another tensor on {tensor.device}"
            )
        if tensor.dtype not in FLOATS:
            raise TypeError(f"PTX layers take float16, float32 and float64, not {tensor.dtype}")
        return self.device.share(tensor.detach().contiguous(), wait=False)

    def run(self) -> None:
        stream = torch.cuda.current_stream(self._place).cuda_stream if self.device.is_gpu else 0
        with self.device.in_order_with(stream):
            self.launches()
