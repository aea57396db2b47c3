"""Atomic writes, versioned formats, size limits and the cache folder."""

from .atomic import write_bytes, write_text
from .cache import cache_folder, cached_bytes
from .reading import FileError, read_text
from .versioned import Format

__all__ = [
    "FileError",
    "Format",
    "cache_folder",
    "cached_bytes",
    "read_text",
    "write_bytes",
    "write_text",
]
