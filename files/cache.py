"""A disk cache for things that can be built again."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from .atomic import write_bytes

MAX_SECTION_BYTES = 512 << 20
_REFILL = 0.1  # the share of a full section that is freed, so that the next scan is far off
_LOCK_SECONDS = 10


def cache_folder() -> Path:
    return Path(os.environ.get("PTXGYM_CACHE") or platformdirs.user_cache_dir("ptxgym"))


def _path(section: str, key: bytes) -> Path:
    return cache_folder() / section / hashlib.sha256(key).hexdigest()


def is_cached(section: str, key: bytes) -> bool:
    return os.path.exists(_path(section, key))


def cached_bytes(section: str, key: bytes, build: Callable[[], bytes]) -> bytes:
    """Returns the bytes stored under `key`, building them if they are missing or damaged."""
    path = _path(section, key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(path, stored[32:]):
            return stored[32:]
    data = build()
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        write_bytes(path, _checksum(path, data) + data, is_durable=False)
        _count(path.parent, path.stat().st_size)
    return data


def _checksum(path: Path, data: bytes) -> bytes:
    # The name counts, so that one entry copied over another reads as damaged.
    return hashlib.sha256(path.name.encode() + data).digest()


def _count(folder: Path, added: int) -> None:
    """Keeps a running total beside the section, so that only a full one has to be scanned."""
    tally = folder.with_name(f"{folder.name}.bytes")
    with filelock.FileLock(f"{tally}.lock", _LOCK_SECONDS):
        try:
            total = int(tally.read_bytes()) + added
        except (FileNotFoundError, ValueError):
            total = None
        if total is None or total > MAX_SECTION_BYTES:
            total = _drop_oldest(folder)
        tally.write_text(str(total))


def _drop_oldest(folder: Path) -> int:
    """Returns the bytes that are left."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process has renamed its new entry.
            status = entry.stat()
            entries.append((status.st_mtime, status.st_size, entry.path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= MAX_SECTION_BYTES and total - size < (1 - _REFILL) * MAX_SECTION_BYTES:
            break
        Path(path).unlink(missing_ok=True)
        total -= size
    return total
