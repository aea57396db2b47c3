"""The process behind `Isolated`. It loads and launches what arrives on its standard input."""

import queue
import signal
import sys
from typing import Any

import numpy as np

from . import LaunchError, Module, PtxError, open_device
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


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # They are the parent's to handle.
        signal.signal(number, signal.SIG_IGN)
    requests: queue.Queue[Message] = queue.Queue()
    replies = listen_to_parent(requests.put)
    device, module = open_device(sys.argv[1]), None
    send(replies, {}, [])
    while True:
        request, arrays = requests.get()
        try:
            if "ptx" in request:
                module = device.load(request["ptx"])
                module.kernel(request["kernel"])
                send(replies, {}, [])
            elif module:
                send(replies, *_launch(module, request, arrays))
        except (PtxError, LaunchError, MemoryError) as error:
            send(replies, {"error": str(error), "in_ptx": isinstance(error, PtxError)}, [])


if __name__ == "__main__":
    main()
