"""Volumes with a class and a box for each slice: generated, or a user's."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...files import FileError, read_npy, read_npz

TEXTURES = ("solid", "rows", "columns", "checks")
SIDE, MAX_CLASSES = 32, 100_000


class Volumes(NamedTuple):
    """Volumes with their targets."""

    volumes: np.ndarray  # [n, slices, height, width]
    positions: np.ndarray  # [n, slices]
    labels: Any = None  # [n, slices]
    boxes: Any = None  # [n, slices, 4]: left, top, right and bottom, in [0, 1]

    def take(self, indices: Any) -> "Volumes":
        return Volumes(*(x if x is None else x[indices] for x in self))  # type: ignore[arg-type]


def generate(count: int, slices: int = 8, seed: Any = 0) -> Volumes:
    """Makes volumes whose slices are noise with one textured rectangle, 6 to 20 pixels a side."""
    rng, shape = np.random.default_rng(seed), (count, slices)
    sizes = rng.integers(6, 21, (*shape, 2))
    corners = rng.integers(0, SIDE - sizes + 1)
    labels = rng.integers(len(TEXTURES), size=shape)
    across, down = np.moveaxis(np.arange(SIDE) - corners[..., None], 2, 0)
    x, y = across[..., None, :], down[..., None]
    inside = (x >= 0) & (x < sizes[..., 0, None, None]) & (y >= 0) & (y < sizes[..., 1, None, None])
    kinds = labels[..., None, None]
    dark = ((y % 2 == 1) & (kinds % 2 == 1)) ^ ((x % 2 == 1) & (kinds >= 2))
    volumes = rng.standard_normal(inside.shape, np.float32) / 10
    volumes += inside * np.where(dark, np.float32(0.4), np.float32(1))
    boxes = np.concatenate([corners, corners + sizes], -1).astype(np.float32) / SIDE
    return Volumes(volumes, _counted(shape), labels, boxes)


def _counted(shape: tuple[int, ...]) -> np.ndarray:
    return np.tile(np.arange(shape[1], dtype=np.float32), (shape[0], 1))


def read_volumes(path: Path, labelled: bool = False) -> Volumes:
    """Reads an `.npz` with the fields of `Volumes`, or an `.npy`. One needs no first axis."""
    arrays = {"volumes": read_npy(path)} if path.suffix.lower() == ".npy" else read_npz(path)[0]
    for name in ("volumes", "labels", "boxes")[: 3 if labelled else 1]:
        if name not in arrays:
            raise FileError(
                f"{path} lacks the array {name!r}; it has {', '.join(arrays) or 'none'}"
            )
    arrays = {name: arrays[name] for name in Volumes._fields if name in arrays}
    if arrays["volumes"].ndim == 3:
        arrays = {name: x[None] for name, x in arrays.items()}
    shape = arrays["volumes"].shape
    if len(shape) != 4 or 0 in shape:
        raise FileError(f"{path}: volumes must be [n, slices, height, width], not {shape}")
    arrays.setdefault("positions", _counted(shape))
    for name, x in arrays.items():
        wanted = {"volumes": shape, "boxes": (*shape[:2], 4)}.get(name, shape[:2])
        if x.shape != wanted or x.dtype.kind not in "biuf":
            raise FileError(
                f"{path}: {name} must be numbers of shape {wanted}, not {x.dtype} {x.shape}"
            )
        with np.errstate(over="ignore"):
            arrays[name] = x = x.astype(np.float32)
        right, rule = np.isfinite(x), "be finite"
        if name == "labels":
            right, rule = np.isin(x, np.arange(MAX_CLASSES)), "be whole numbers from 0"
        elif name == "boxes":
            right = ((x[..., :2] >= 0) & (x[..., :2] <= x[..., 2:]) & (x[..., 2:] <= 1)).all(-1)
            rule = "be left, top, right and bottom, from 0 to 1"
        if not right.all():
            volume, index, *_ = np.unravel_index(right.argmin(), right.shape)
            raise FileError(f"{path}: {name} must {rule}; see volume {volume}, slice {index}")
    if "labels" in arrays:
        arrays["labels"] = arrays["labels"].astype(np.int64)
    return Volumes(**arrays)
