"""The process behind `Isolated`. It loads and launches what arrives on its standard input."""

import queue
import signal
import sys
from typing import Any

import numpy as np

from . import Device, DeviceArray, LaunchError, Module, PtxError, TimeLimitError, open_device
from .children import Message, listen_to_parent


def _arguments(
    device: Device, request: dict[str, Any], arrays: list[np.ndarray]
) -> tuple[list[Any], list[DeviceArray]]:
    """The kernel's arguments, and the whole arrays that they point into."""
    resident = [device.to_device(array) for array in arrays]
    arguments = [
        resident[x["array"]][x["skip"] :] if isinstance(x, dict) else x
        for x in request["arguments"]
    ]
    return arguments, resident


def _launch(module: Module, request: dict[str, Any], arrays: list[np.ndarray]) -> Message:
    device, kernel = module.device, module.kernel(request["kernel"])
    arguments, resident = _arguments(device, request, arrays)

    def launch() -> None:
        kernel(*arguments, grid=request["grid"], block=request["block"])

    seconds = device.time(launch, request["repeats"]) if request["repeats"] else launch()
    reply = {"seconds": seconds or [], "registers": getattr(kernel, "registers", 0)}
    return reply, [array.numpy() for array in resident]


def _launch_blocks(module: Module, request: dict[str, Any], arrays: list[np.ndarray]) -> Message:
    """Runs some blocks of the grid one by one, or all together. It returns no arrays."""
    from .cpu.device import CpuDevice

    device, kernel = module.device, module.kernel(request["kernel"])
    assert isinstance(device, CpuDevice)
    arguments, _ = _arguments(device, request, arrays)
    try:
        for number in request["blocks"] or [None]:
            device.launcher.only_block = number
            kernel(*arguments, grid=request["grid"], block=request["block"])
    finally:
        device.launcher.only_block = None
    return {}, []


class Runner:
    """Holds the module that was loaded last."""

    def __init__(self, device: Device) -> None:
        self._device, self._module = device, None

    def answer(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Message:
        try:
            if "ptx" not in request:
                assert self._module
                launch = _launch_blocks if "blocks" in request else _launch
                return launch(self._module, request, arrays)
            self._module = self._device.load(request["ptx"])
            self._module.kernel(request["kernel"])
        except TimeLimitError:
            raise
        except (PtxError, LaunchError, MemoryError) as error:
            line = getattr(error, "line", None)
            return {"error": str(error), "in_ptx": isinstance(error, PtxError), "line": line}, []
        return {}, []


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # They are the parent's to handle.
        signal.signal(number, signal.SIG_IGN)
    requests: queue.Queue[Message] = queue.Queue()
    reply = listen_to_parent(requests.put)
    runner = Runner(open_device(sys.argv[1], check="check" in sys.argv[2:]))
    reply({})
    while True:
        reply(*runner.answer(*requests.get()))


if __name__ == "__main__":
    main()
