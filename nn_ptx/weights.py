"""Weights as `.npz`, `.safetensors` or a PyTorch state dict, under PyTorch's names.

The format's version is in the archive's comment or in the metadata, and not among the arrays, so
that `load_state_dict` takes all that the file holds.
"""

import contextlib
import io
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..files import FileError, Format, check_writable, read_npz, write_bytes
from ..files.archives import MAX_UNPACKED_BYTES, check_size

WEIGHTS = Format("ptxgym-weights", 1)
SUFFIXES = (".pth", ".pt", ".npz", ".safetensors")
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model", "net")

Arrays = dict[str, np.ndarray]


def check_weights_path(path: Path) -> None:
    check_writable(path, SUFFIXES)


def save_weights(path: Path, arrays: Arrays) -> None:
    check_weights_path(path)
    stamp, buffer = json.dumps(WEIGHTS.stamp({})), io.BytesIO()
    if path.suffix == ".safetensors":
        buffer.write(safetensors.numpy.save(arrays, {"format": "pt", "ptxgym": stamp}))
    elif path.suffix == ".npz":
        np.savez(buffer, **dict[str, Any](arrays))
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.comment = stamp.encode()
    else:
        import torch

        state = OrderedDict((name, torch.tensor(x)) for name, x in arrays.items())
        vars(state)["_metadata"] = {"": {"ptxgym": stamp}}
        torch.save(state, buffer)
    write_bytes(path, buffer.getvalue())


def load_weights(path: Path) -> Arrays:
    """Goes by the contents. Files that other programs wrote have no version, and are read too."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    check_size(path, path.stat().st_size)
    if start[8:9] == b"{":
        arrays, stamp = _safetensors(path)
    elif start.lstrip().startswith((b"<", b"version https://git-lfs")):
        raise FileError(
            f"{path} is an HTML page or a Git LFS pointer: its download probably failed"
        )
    elif _is_pytorch(path, start):
        arrays, stamp = _pytorch(path)
    else:
        arrays, stamp = _safetensors(path) if path.suffix == ".safetensors" else read_npz(path)
    if WEIGHTS.name in stamp:
        WEIGHTS.fields(path, stamp)
    return arrays


def _is_pytorch(path: Path, start: bytes) -> bool:
    with (
        contextlib.suppress(zipfile.BadZipFile, OSError, ValueError),
        zipfile.ZipFile(path) as file,
    ):
        if sum(entry.file_size for entry in file.infolist()) > MAX_UNPACKED_BYTES:
            return False  # `read_npz` refuses it with the limit.
        return any(name.endswith("data.pkl") for name in file.namelist())
    return start[:1] == b"\x80" or path.suffix in (".pth", ".pt")


def _from_tensor(tensor: Any) -> np.ndarray:
    return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).detach().numpy()


def _safetensors(path: Path) -> tuple[Arrays, str]:
    try:
        with safetensors.safe_open(path, "np") as file:
            stamp = (file.metadata() or {}).get("ptxgym", "")
            if not any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys()):
                return {name: file.get_tensor(name) for name in file.keys()}, stamp
        with safetensors.safe_open(path, "pt") as file:  # NumPy has no bfloat16.
            return {name: _from_tensor(file.get_tensor(name)) for name in file.keys()}, stamp
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise FileError(f"{path} is not a usable .safetensors file: {error}") from None


def _pytorch(path: Path) -> tuple[Arrays, str]:
    import torch

    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise FileError(
                f"{path} is in the format of before PyTorch 1.6, which this PyTorch cannot read "
                "safely: load it and save it again with PyTorch 2.13 or earlier"
            ) from None
        raise FileError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled: "
            "save the model with torch.save(model.state_dict(), FILE)"
        ) from None
    except Exception as error:  # A damaged file can fail anywhere in PyTorch's reader.
        cause = str(error).partition(". ")[0] or type(error).__name__
        raise FileError(f"{path} is truncated, damaged or not a state dict: {cause}") from None
    if not isinstance(state, Mapping):
        raise FileError(f"{path} holds a {type(state).__name__}, not a state dict")
    inner = (state[key] for key in _CHECKPOINT_KEYS if isinstance(state.get(key), Mapping))
    state = next(inner, state)
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_sparse or tensor.is_quantized:
            raise FileError(f"{path} has the unknown key {name!r}, which is not a plain tensor")
    check_size(path, sum(tensor.nbytes for tensor in state.values()))
    stamp = getattr(state, "_metadata", {}).get("", {}).get("ptxgym", "")
    return {str(name): _from_tensor(tensor) for name, tensor in state.items()}, str(stamp)
