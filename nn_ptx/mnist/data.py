"""Finds and reads a data set: IDX files, Keras's `mnist.npz`, or CSV."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...files import FileError, read_npz, read_table
from .download import cached_mnist
from .idx import read_idx

_SPLITS = {"train": "train", "test": "t10k|test"}
_LABEL_NAMES = {"label", "labels", "class", "target", "digit", "y"}


class Examples(NamedTuple):
    """Images with their labels."""

    images: np.ndarray  # [n, pixels] of uint8
    labels: np.ndarray


class DataSet(NamedTuple):
    """The examples for training and for testing."""

    train: Examples
    test: Examples


def load(path: str | os.PathLike[str] | None = None) -> DataSet:
    """Reads a data set from a folder, an `.npz` or one of its files, or else downloads MNIST."""
    return DataSet(*_load(path, DataSet._fields))


def load_test(path: str | os.PathLike[str] | None = None) -> Examples:
    """As `load`, but it needs only the test set's files."""
    return _load(path, ["test"])[0]


def _load(path: str | os.PathLike[str] | None, splits: Sequence[str]) -> list[Examples]:
    path = cached_mnist() if path is None else Path(path).expanduser()
    if not path.exists():
        raise FileError(f"{path} does not exist")
    if path.is_file() and path.suffix.lower() == ".npz":
        return _keras(path, splits)
    folder = path.parent if path.is_file() else path
    readers = [(r"images[-._]idx3", _idx), (r"\.[ct]sv(\.gz)?$", _csv)]
    for pattern, read in readers[::-1] if re.search(readers[1][0], path.name.lower()) else readers:
        if _find(folder, f"({_SPLITS[splits[0]]}).*{pattern}"):
            return [read(folder, _SPLITS[split], pattern) for split in splits]
    if archive := _find(folder, r"\.npz$"):
        return _keras(archive, splits)
    prefix = _SPLITS[splits[0]].partition("|")[0]
    raise FileError(
        f"{folder} holds no {prefix}-images-idx3-ubyte, mnist.npz or mnist_{splits[0]}.csv"
    )


def _find(folder: Path, pattern: str) -> Path | None:
    """The nearest match, down to torchvision's `MNIST/raw`. A file comes before its `.gz`."""
    for depth in ("*", "*/*", "*/raw/*"):
        named = (x for x in folder.glob(depth) if re.search(pattern, x.name.lower()))
        found = sorted(x for x in named if x.is_file() and not x.name.startswith("."))
        kinds = {(x.parent, re.sub(r"\W|gz$", "", x.name)) for x in found}
        if len(kinds) > 1:
            raise FileError(
                f"{folder} holds several data sets ({found[0]}, {found[-1]}): name one's folder"
            )
        if found:
            return found[0]
    return None


def _needed(folder: Path, split: str, pattern: str) -> Path:
    if found := _find(folder, f"({split}).*{pattern}"):
        return found
    kind = "a CSV file" if "sv" in pattern else f"the IDX {pattern[:6]}"
    raise FileError(f"{folder} lacks {kind} with {split.replace('|', ' or ')} in the name")


def _idx(folder: Path, split: str, pattern: str) -> Examples:
    images, labels = _needed(folder, split, pattern), _needed(folder, split, "labels[-._]idx1")
    return _examples(f"{images} and {labels.name}", read_idx(images, 3), read_idx(labels, 1))


def _keras(path: Path, splits: Sequence[str]) -> list[Examples]:
    arrays, _ = read_npz(path)
    if missing := {f"{part}_{x}" for part in "xy" for x in splits} - set(arrays):
        raise FileError(f"{path} lacks {', '.join(sorted(missing))}")
    return [_examples(f"{path} ({x})", arrays[f"x_{x}"], arrays[f"y_{x}"]) for x in splits]


def _csv(folder: Path, split: str, pattern: str) -> Examples:
    path = _needed(folder, split, pattern)
    names, rows = read_table(path)
    if names and (not names[0] or names[0].lower() in ("id", "index", "unnamed: 0")):
        names, rows = names[1:], rows[:, 1:]
    named = [index for index, name in enumerate(names) if name.lower() in _LABEL_NAMES]
    if not named and round(rows.shape[1] ** 0.5) ** 2 == rows.shape[1]:
        raise FileError(f"{path} has {rows.shape[1]} columns of pixels, and none of labels")
    last = not named and not np.ptp(rows[:, 0]) and np.ptp(rows[:, -1])  # A corner pixel is blank.
    column = named[0] if named else -1 if last else 0
    pixels = np.delete(np.arange(rows.shape[1]), column).tolist()
    numbers = [[int(x) for x in re.findall(r"[0-9]{1,9}", name)] for name in names]
    if names and all(numbers[index] for index in pixels):  # as in pixel7 or 3x12
        pixels.sort(key=numbers.__getitem__)
    return _examples(str(path), rows.take(pixels, axis=1), rows[:, column])


def _examples(source: str, images: np.ndarray, labels: np.ndarray) -> Examples:
    if images.dtype.kind not in "uif" or labels.dtype.kind not in "uif" or images.ndim < 2:
        raise FileError(f"{source}: expected numbers, with a row for each image")
    if len(images) != labels.size or not images.size:
        raise FileError(f"{source}: there are {len(images):,} images and {labels.size:,} labels")
    images, labels = images.reshape(len(images), -1), labels.ravel()
    for what, values, high in (("pixel", images, 255), ("label", labels, 2**24)):
        if values.dtype != np.uint8:
            wrong = np.argwhere(~((values >= 0) & (values <= high) & (values == np.rint(values))))
            if len(wrong):
                value, example = values[tuple(wrong[0])], wrong[0][0] + 1
                raise FileError(
                    f"{source}: {what} {value:g} of example {example} is out of range: it must "
                    f"be a whole number from 0 to {255 if what == 'pixel' else 'the last class'}"
                )
    return Examples(images.astype(np.uint8), labels.astype(np.int64))
