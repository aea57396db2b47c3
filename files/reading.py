"""Reads text as editors and shells really save it."""

from pathlib import Path

MAX_TEXT_BYTES = 16 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
# On so small a sample the first encoding that fits is taken. By its looks, valid UTF-8 may not be.
_FIRST_FIT = {"steps": 1, "chunk_size": 1, "threshold": 100, "preemptive_behaviour": False}


class FileError(ValueError):
    """A file cannot be used. The message names the file and the cause."""


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Returns UTF-8, UTF-16 or Windows-1252 text with `\\n` line ends and no byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise FileError(f"{path} is larger than the limit of {limit:,} bytes")
    return decode_text(path, data)


def decode_text(path: Path, data: bytes) -> str:
    import charset_normalizer  # Few files need it.

    text = str(charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, **_FIRST_FIT).best())
    if "\0" in text:
        raise FileError(f"{path} is a binary file, not text")
    # Text pasted from a web page has no-break spaces, and DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a")
