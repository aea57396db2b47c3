"""Writes that leave the old file or the new one, never a part of either."""

import os
import secrets
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from .reading import FileError

_WAITS = (0.01, 0.03, 0.1, 0.3, 0.6, 1)  # seconds


def check_writable(path: Path, suffixes: Sequence[str] = ()) -> None:
    """Refuses a bad name or place before the work that would end in it."""
    if suffixes and path.suffix not in suffixes:
        listed = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise FileError(f"{path} must end in {listed}")
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        nearest = next(x for x in path.absolute().parents if os.path.lexists(x))
        # Only a write tells: permissions say nothing of a full disk or of /proc.
        with tempfile.NamedTemporaryFile(
            dir=nearest, prefix=f".{path.name}.", suffix=".partial"
        ) as file:
            file.write(b"\0")
            file.flush()
    except OSError as error:
        raise FileError(f"{path} cannot be written as a file: {error.strerror}") from None


def path_for_unfinished(path: Path) -> Path:
    """Where work that was cut short is saved. It never replaces a result that is there."""
    return path.with_stem(f"{path.stem}.partial") if path.exists() else path


def _replace(source: Path, target: Path) -> None:
    """On Windows it fails while a scanner or an indexer holds either file."""
    for wait in _WAITS:
        try:
            os.replace(source, target)
            return
        except PermissionError:
            time.sleep(wait)
    os.replace(source, target)


def write_bytes(path: Path, data: bytes, is_durable: bool = True) -> None:
    """A file that is not durable is quicker to write, and a power cut may damage it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())
