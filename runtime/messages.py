"""What a worker and its parent say to each other: a line of JSON, then the bytes of its arrays."""

import json
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

Message = tuple[dict[str, Any], list[np.ndarray]]


def send(stream: IO[bytes], fields: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    layouts = [(array.dtype.str, array.shape) for array in arrays]
    stream.write(json.dumps([fields, layouts]).encode() + b"\n")
    for array in arrays:
        stream.write(np.ascontiguousarray(array).data)
    stream.flush()


def receive(stream: IO[bytes]) -> Message | None:
    """Returns None once the other side has gone."""
    try:
        fields, layouts = json.loads(stream.readline())
        return fields, [
            np.frombuffer(stream.read(np.empty(shape, dtype).nbytes), dtype).reshape(shape)
            for dtype, shape in layouts
        ]
    except (OSError, ValueError):
        return None
