"""Fetches MNIST (LeCun, Cortes and Burges) into the cache."""

import os
from pathlib import Path

from ...files import FileError, cache_folder, download

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
)
# Of the unpacked files, since mirrors pack them differently.
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte.gz": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte.gz": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte.gz": "27ae3e4e09519cfbb04c329615203637",
}


def cached_mnist() -> Path:
    folder, mirror = cache_folder() / "mnist", os.environ.get("PTXGYM_MNIST_URL")
    for name, md5 in CHECKSUMS.items():
        urls = [f"{base.rstrip('/')}/{name}" for base in ([mirror] if mirror else MIRRORS)]
        try:
            download(urls, folder / name, md5)
        except FileError as error:
            raise FileError(
                f"{error}. Supply the files with --data DIR, "
                f"or put {', '.join(CHECKSUMS)} in {folder}"
            ) from None
    return folder
