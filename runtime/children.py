"""A worker process, seen from its parent and from within.

It starts with `-m`, because `multiprocessing` fails in unguarded scripts and inside a pool.
A message is a line of JSON, and then the bytes of its arrays.
"""

import contextlib
import functools
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

Message = tuple[dict[str, Any], list[np.ndarray]]


def _send(stream: IO[bytes], fields: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> None:
    layouts = [(array.dtype.str, array.shape) for array in arrays]
    stream.write(json.dumps([fields, layouts]).encode() + b"\n")
    for array in arrays:
        stream.write(np.ascontiguousarray(array).data)
    stream.flush()


def _receive(stream: IO[bytes]) -> Message | None:
    """Returns None once the other side has gone."""
    try:
        fields, layouts = json.loads(stream.readline())
        return fields, [
            np.frombuffer(stream.read(np.empty(shape, dtype).nbytes), dtype).reshape(shape)
            for dtype, shape in layouts
        ]
    except (OSError, ValueError):
        return None


class Child:
    """`replies` gets its messages, and None once it is gone. `options` are those of `Popen`."""

    def __init__(self, module: str, *arguments: str, **options: Any) -> None:
        self._errors = tempfile.TemporaryFile()
        # -P keeps the current folder's modules from shadowing any that the worker imports.
        command, pipe = [sys.executable, "-P", "-m", module, *arguments], subprocess.PIPE
        self.process: subprocess.Popen[Any] = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._errors, **options
        )
        self.replies: queue.Queue[Message | None] = queue.Queue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self.process.stdout
        with self.process.stdout:
            while message := _receive(self.process.stdout):
                self.replies.put(message)
        self.replies.put(None)

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def send(self, fields: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # A dead worker shows in the reply.
            _send(self.process.stdin, fields, arrays)

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit status {self.process.returncode}"

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._listener.join()
        self._errors.close()
        with contextlib.suppress(OSError):
            if self.process.stdin:
                self.process.stdin.close()


def listen_to_parent(on_message: Callable[[Message], None]) -> Callable[..., None]:
    """Calls `on_message` from a thread, and returns a function that sends a reply."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1):  # Neither a kernel's printf nor a user's code may reach the parent.
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def listen() -> None:
        while message := _receive(requests):
            on_message(message)
        os._exit(0)  # The parent is gone, and endless work must not outlive it.

    threading.Thread(target=listen, daemon=True).start()
    return functools.partial(_send, replies)
