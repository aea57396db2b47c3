"""The loop of a worker process, whatever its jobs are."""

import _thread
import functools
import queue
import signal
import sys
from collections.abc import Callable
from typing import Any

from ...runtime import open_device
from ...runtime.children import Message, listen_to_parent

open_once = functools.cache(open_device)


def serve(run: Callable[[dict[str, Any], str], None]) -> None:
    """`run` takes a job's fields, and the device that the command line names."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    jobs: queue.Queue[dict[str, Any]] = queue.Queue()

    def on_message(message: Message) -> None:
        jobs.put(message[0]) if message[0] else _thread.interrupt_main()

    reply = listen_to_parent(on_message)
    try:
        while True:
            run(jobs.get(), sys.argv[1])
            reply({})
    except KeyboardInterrupt:
        sys.exit("it was interrupted")
