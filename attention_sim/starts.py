"""Starting points: random ones, a user's file, and the checks on both."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..files import FileError, read_npy, read_npz, read_table
from ..runtime.checks import check_count, finite_array

MAX_D, MAX_COORDINATES = 1024, (1 << 31) - (1 << 16)


def _check_sizes(systems: int, n: int, d: int) -> None:
    check_count("d", d, 1, MAX_D)
    check_count("n", n, 1, MAX_COORDINATES)
    check_count("the number of systems", systems, 1, MAX_COORDINATES)
    if systems * n * d > MAX_COORDINATES:
        raise ValueError(
            f"{systems * n * d:,} coordinates are over the limit of {MAX_COORDINATES:,}"
        )


def random_points(
    n: int, d: int, systems: int | None = None, seed: int = 0, dtype: Any = np.float32
) -> np.ndarray:
    """Standard normal points. `simulate` scales them to the sphere, where they are uniform."""
    _check_sizes(1 if systems is None else systems, n, d)
    shape = (n, d) if systems is None else (systems, n, d)
    rng = np.random.default_rng(check_count("seed", seed, 0, 2**64 - 1))
    return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)


def read_points(path: str | os.PathLike[str]) -> np.ndarray:
    """A row for each point, from `.npy`, a table, or an `.npz`: its one array, or a run's end."""
    path = Path(path).expanduser()
    if path.suffix.lower() == ".npy":
        return read_npy(path)
    if path.suffix.lower() != ".npz":
        return read_table(path, np.float64, labelled=True)[1]
    arrays, _ = read_npz(path)
    if len(arrays) != 1 and "final" not in arrays:
        raise FileError(f"{path} must hold one array, or one named final; it has {list(arrays)}")
    return arrays.get("final", next(iter(arrays.values())))


def checked_start(x0: Any, dtype: Any, on_sphere: bool) -> np.ndarray:
    """A copy in the run's type, which is float64 unless x0 holds narrower floats."""
    shape = np.shape(x0)
    if len(shape) not in (2, 3):
        raise ValueError(f"the start must have shape (n, d) or (systems, n, d), not {shape}")
    _check_sizes(*(1, *shape)[-3:])
    x = finite_array("the start", x0)
    if dtype is None:
        dtype = np.float32 if x.dtype.kind == "f" and x.itemsize <= 4 else np.float64
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype!r}")
    x = x.astype(np.promote_types(x.dtype, dtype))
    largest = np.abs(x).max(axis=-1, keepdims=True)
    if not on_sphere:
        if largest.max() > np.finfo(dtype).max ** 0.5 / (4 * MAX_D):
            raise ValueError(
                f"the start reaches {largest.max():.3g}, and its squares would overflow"
            )
        return x.astype(dtype, copy=False)
    if not largest.all():
        *system, particle, _ = np.argwhere(largest == 0)[0].tolist()
        where = f"row {particle}" + "".join(f" of system {index}" for index in system)
        raise ValueError(f"{where} of the start is a zero vector, which has no place on the sphere")
    x /= largest  # so that the squares neither overflow nor vanish
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    return x.astype(dtype, copy=False)
