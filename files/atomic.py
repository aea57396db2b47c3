"""Writes that leave the old file or the new one, never a part of either."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from .reading import FileError


def check_writable(path: Path, suffixes: Sequence[str]) -> None:
    """Refuses a bad name before the work that would end in it."""
    if path.suffix not in suffixes:
        listed = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise FileError(f"{path} must end in {listed}")
    if path.is_dir() or not next(x for x in path.absolute().parents if x.exists()).is_dir():
        raise FileError(f"{path} cannot be written as a file")


def write_bytes(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())
