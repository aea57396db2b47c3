"""Weights as `.npz` or `.safetensors`, under PyTorch's names.

The format's version is in the archive's comment or in the metadata, and not among the arrays, so
that `load_state_dict` takes all that the file holds.
"""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from ..files import FileError, Format, read_npz, write_bytes

WEIGHTS = Format("ptxgym-weights", 1)
SUFFIXES = (".npz", ".safetensors")


def check_weights_path(path: Path) -> None:
    if path.suffix not in SUFFIXES:
        raise FileError(f"{path} must end in {' or '.join(SUFFIXES)}")
    if path.is_dir() or not next(x for x in path.absolute().parents if x.exists()).is_dir():
        raise FileError(f"{path} cannot be written as a file")


def save_weights(path: Path, arrays: dict[str, np.ndarray]) -> None:
    check_weights_path(path)
    stamp = json.dumps(WEIGHTS.stamp({}))
    if path.suffix == ".safetensors":
        write_bytes(path, safetensors.numpy.save(arrays, {"format": "pt", "ptxgym": stamp}))
        return
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = stamp.encode()
    write_bytes(path, buffer.getvalue())


def load_weights(path: Path) -> dict[str, np.ndarray]:
    """Also reads files that other programs wrote, which have no version."""
    if path.suffix == ".safetensors":
        try:
            with safetensors.safe_open(path, "np") as file:
                arrays = {name: file.get_tensor(name) for name in file.keys()}
                stamp = (file.metadata() or {}).get("ptxgym", "")
        except (safetensors.SafetensorError, OSError, TypeError) as error:
            raise FileError(f"{path} is not a usable .safetensors file: {error}") from None
    else:
        arrays, stamp = read_npz(path)
    if WEIGHTS.name in stamp:
        WEIGHTS.fields(path, stamp)
    return arrays
