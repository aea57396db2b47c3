"""Packed files, read within a limit on what they unpack to."""

import gzip
import lzma
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from .reading import FileError

MAX_UNPACKED_BYTES = 1 << 30
_DAMAGE = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
# NumPy evaluates an array's header, and allocates what that asks for.
_BAD_HEADER = (
    OverflowError,
    MemoryError,
    RuntimeError,
    TypeError,
    SyntaxError,
    tokenize.TokenError,
)


def check_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise FileError(f"{path} holds more than the limit of {MAX_UNPACKED_BYTES:,} bytes")


def read_unpacked(path: Path) -> bytes:
    """A file's bytes, unpacked if it is gzipped, whatever its name."""
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            source, parts = gzip.GzipFile(fileobj=file) if packed else file, []
            while len(parts) << 24 <= MAX_UNPACKED_BYTES and (part := source.read(1 << 24)):
                parts.append(part)
    except EOFError:
        raise FileError(f"{path} is truncated: its gzip stream ends early") from None
    except _DAMAGE as error:
        raise FileError(f"cannot read {path}: {error}") from None
    check_size(path, sum(map(len, parts)))
    return b"".join(parts)


def read_npy(path: Path) -> np.ndarray:
    """Nothing is unpickled, and a header cannot ask for more memory than its file holds."""
    try:
        stored = np.lib.format.open_memmap(path, "r")
    except (*_DAMAGE, *_BAD_HEADER) as error:
        raise FileError(f"{path} is not a usable .npy file: {error}") from None
    check_size(path, stored.nbytes)
    return np.array(stored)


def read_npz(path: Path, is_packed: bool = True) -> tuple[dict[str, np.ndarray], str]:
    """The arrays and the archive's comment. Nothing is unpickled.

    One that is not packed may be of any size.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            most = max(MAX_UNPACKED_BYTES, 0 if is_packed else path.stat().st_size)
            if sum(entry.file_size for entry in archive.infolist()) > most:
                raise ValueError(f"it unpacks to more than {most:,} bytes")
            comment = archive.comment.decode(errors="replace")
        with np.load(path, allow_pickle=False) as stored:
            # Before NumPy 2.2, `savez` stored its argument `allow_pickle` as an array.
            return {x: np.asarray(stored[x]) for x in stored if x != "allow_pickle"}, comment
    except (*_DAMAGE, *_BAD_HEADER, lzma.LZMAError) as error:
        raise FileError(f"{path} is truncated, damaged or not an .npz file: {error}") from None
