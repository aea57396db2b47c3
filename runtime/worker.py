"""The process behind `Isolated`. It loads and launches what arrives on its standard input."""

import queue
import signal
import sys
from typing import Any

import numpy as np

from . import Device, LaunchError, Module, PtxError, TimeLimitError, open_device
from .children import listen_to_parent
from .messages import Message, send


def _launch(module: Module, request: dict[str, Any], arrays: list[np.ndarray]) -> Message:
    device, kernel = module.device, module.kernel(request["kernel"])
    resident = [device.to_device(array) for array in arrays]
    arguments = [
        resident[x["array"]][x["skip"] :] if isinstance(x, dict) else x
        for x in request["arguments"]
    ]

    def launch() -> None:
        kernel(*arguments, grid=request["grid"], block=request["block"])

    seconds = device.time(launch, request["repeats"]) if request["repeats"] else launch()
    reply = {"seconds": seconds or [], "registers": getattr(kernel, "registers", 0)}
    return reply, [array.numpy() for array in resident]


class Runner:
    """Holds the module that was loaded last."""

    def __init__(self, device: Device) -> None:
        self._device, self._module = device, None

    def answer(self, request: dict[str, Any], arrays: list[np.ndarray]) -> Message:
        try:
            if "ptx" not in request:
                assert self._module
                return _launch(self._module, request, arrays)
            self._module = self._device.load(request["ptx"])
            self._module.kernel(request["kernel"])
        except TimeLimitError:
            raise
        except (PtxError, LaunchError, MemoryError) as error:
            return {"error": str(error), "in_ptx": isinstance(error, PtxError)}, []
        return {}, []


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # They are the parent's to handle.
        signal.signal(number, signal.SIG_IGN)
    requests: queue.Queue[Message] = queue.Queue()
    replies = listen_to_parent(requests.put)
    runner = Runner(open_device(sys.argv[1]))
    send(replies, {}, [])
    while True:
        send(replies, *runner.answer(*requests.get()))


if __name__ == "__main__":
    main()
