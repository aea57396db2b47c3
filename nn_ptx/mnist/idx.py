"""The IDX format of unsigned bytes."""

import math
import struct
from pathlib import Path

import numpy as np

from ...files import FileError, read_unpacked
from ...files.archives import MAX_UNPACKED_BYTES


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    data, start = read_unpacked(path), 4 + 4 * dimensions
    if data[:1024].lstrip()[:1] == b"<":
        raise FileError(f"{path} is an HTML page, not an IDX file: its download probably failed")
    if len(data) >= 4 and data[:4] != bytes([0, 0, 8, dimensions]):
        wanted = "images" if dimensions == 3 else "labels"
        raise FileError(
            f"{path} is not an IDX file of {wanted}: it begins with {data[:4].hex(' ')}"
        )
    if len(data) < start:
        raise FileError(f"{path} is truncated: it ends inside its header")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    if math.prod(max(size, 1) for size in shape) > MAX_UNPACKED_BYTES:
        raise FileError(
            f"{path} is truncated, damaged or too large: its header promises "
            f"{' x '.join(map(str, shape))} bytes, over the limit of {MAX_UNPACKED_BYTES:,}"
        )
    if len(data) - start != math.prod(shape):
        fault = "truncated" if len(data) - start < math.prod(shape) else "too long"
        raise FileError(
            f"{path} is {fault}: its header promises {math.prod(shape):,} bytes, "
            f"and it holds {len(data) - start:,}"
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
