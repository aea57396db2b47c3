"""A disk cache for things that can be built again."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from .atomic import write_bytes

MAX_SECTION_BYTES = 512 << 20


def cache_folder() -> Path:
    return Path(os.environ.get("PTXGYM_CACHE") or platformdirs.user_cache_dir("ptxgym"))


def cached_bytes(section: str, key: bytes, build: Callable[[], bytes]) -> bytes:
    """Returns the bytes stored under `key`, building them if they are missing or damaged."""
    path = cache_folder() / section / hashlib.sha256(key).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(path, stored[32:]):
            return stored[32:]
    data = build()
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        write_bytes(path, _checksum(path, data) + data)
        _drop_oldest(path.parent)
    return data


def _checksum(path: Path, data: bytes) -> bytes:
    # The name counts, so that one entry copied over another reads as damaged.
    return hashlib.sha256(path.name.encode() + data).digest()


def _drop_oldest(folder: Path) -> None:
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    excess = sum(status.st_size for status, _ in entries) - MAX_SECTION_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            return
        os.unlink(path)
        excess -= status.st_size
