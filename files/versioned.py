"""Stored formats that carry their name and version."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .archives import read_npz
from .atomic import write_bytes, write_text
from .reading import FileError, read_text

_HEADER = "header.json"


@dataclass(frozen=True)
class Format:
    """A JSON object, alone or beside arrays in an `.npz`. Nothing in it is pickled."""

    name: str
    version: int

    def stamp(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version, **fields}

    def write_json(self, path: Path, fields: dict[str, Any]) -> None:
        write_text(path, json.dumps(self.stamp(fields), indent=2, allow_nan=False) + "\n")

    def read_json(self, path: Path) -> dict[str, Any]:
        return self.fields(path, read_text(path))

    def write_arrays(
        self,
        path: Path,
        fields: dict[str, Any],
        arrays: dict[str, np.ndarray],
        is_packed: bool = True,
    ) -> None:
        header = np.frombuffer(json.dumps(self.stamp(fields)).encode(), np.uint8)
        buffer = io.BytesIO()
        named: dict[str, Any] = {_HEADER: header, **arrays}
        (np.savez_compressed if is_packed else np.savez)(buffer, **named)
        write_bytes(path, buffer.getvalue())

    def read_arrays(
        self, path: Path, is_packed: bool = True
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays, _ = read_npz(path, is_packed)
        header = arrays.pop(_HEADER, np.frombuffer(b"{}", np.uint8))
        return self.fields(path, header.tobytes().decode(errors="replace")), arrays

    def fields(self, path: Path, text: str) -> dict[str, Any]:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path} is damaged: {error}") from None
        if not isinstance(fields, dict) or fields.pop("format", None) != self.name:
            raise FileError(f"{path} is not a {self.name} file")
        version = fields.pop("format_version", None)
        if version != self.version:
            raise FileError(
                f"{path} has version {version!r} of {self.name}; "
                f"this release reads version {self.version}"
            )
        return fields
