"""A small made-up data set in MNIST's shape: ten patterns under noise."""

import gzip
import struct

import numpy as np

from ptxgym.nn_ptx.mnist import DataSet, Examples


def made_up(train=300, test=100, side=28):
    rng = np.random.default_rng(0)
    patterns = rng.random((10, side * side)) < 0.2
    labels = rng.integers(10, size=train + test)
    images = (patterns[labels] * rng.integers(256, size=(len(labels), side * side))).astype(
        np.uint8
    )
    return DataSet(
        Examples(images[:train], labels[:train]), Examples(images[train:], labels[train:])
    )


def idx_bytes(array):
    return (
        struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        + array.astype(np.uint8).tobytes()
    )


def write_idx(folder, data, separator="-", suffix="", packed=False):
    folder.mkdir(parents=True, exist_ok=True)
    for split, (images, labels) in zip(("train", "t10k"), data, strict=True):
        side = round(images.shape[1] ** 0.5)
        for kind, array in (("images", images.reshape(-1, side, side)), ("labels", labels)):
            name = f"{split}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
            (folder / name).write_bytes(
                gzip.compress(idx_bytes(array)) if packed else idx_bytes(array)
            )
    return folder
