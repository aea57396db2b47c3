import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from PIL import Image

from ptxgym.files import FileError, read_table, read_unpacked
from ptxgym.nn_ptx import mnist
from ptxgym.nn_ptx.images import open_image
from ptxgym.nn_ptx.mnist import download
from support.digits import idx_bytes, made_up, write_idx

DATA = made_up(30, 10, side=4)
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def write_csv(folder, header="", label_last=False, delimiter=","):
    for split, (images, labels) in DATA._asdict().items():
        rows = np.c_[images, labels] if label_last else np.c_[labels, images]
        np.savetxt(folder / f"mnist_{split}.csv", rows, "%d", delimiter, header=header, comments="")
    return folder


def write_keras(folder):
    arrays = {f"x_{name}": x.images.reshape(-1, 4, 4) for name, x in DATA._asdict().items()}
    np.savez(folder / "mnist.npz", **arrays, y_train=DATA.train.labels, y_test=DATA.test.labels)
    return folder


PIXELS = ",".join(f"{row}x{column}" for row in range(4) for column in range(4))
LAYOUTS = {
    "idx": lambda folder: write_idx(folder, DATA),
    "gzipped": lambda folder: write_idx(folder, DATA, suffix=".gz", packed=True),
    "gzipped without saying so": lambda folder: write_idx(folder, DATA, packed=True),
    "dotted": lambda folder: write_idx(folder, DATA, separator="."),
    "one file of the set": lambda folder: write_idx(folder, DATA) / IMAGES,
    "torchvision": lambda folder: write_idx(
        write_idx(folder / "FashionMNIST/raw", DATA), DATA, "-", ".gz", True
    ).parents[1],
    "keras folder": write_keras,
    "keras file": lambda folder: write_keras(folder) / "mnist.npz",
    "csv": write_csv,
    "csv with a header": lambda folder: write_csv(folder, f"label,{PIXELS}"),
    "csv with numbered columns": lambda folder: write_csv(folder, ",".join(map(str, range(17)))),
    "csv with the class last": lambda folder: write_csv(folder, f"{PIXELS},class", label_last=True),
    "csv with semicolons": lambda folder: write_csv(folder, delimiter=";"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_the_same(tmp_path, layout):
    np.testing.assert_equal(mnist.load(LAYOUTS[layout](tmp_path)), DATA)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (IMAGES, lambda data: data[:-1], "truncated: its header promises 480"),
        (IMAGES, lambda data: data[:7], "truncated"),
        (IMAGES, lambda data: gzip.compress(data)[:-20], "truncated"),
        (IMAGES, lambda data: data[:4] + b"\xff" * 12, "truncated"),
        (IMAGES, lambda _: b"\n<!DOCTYPE html>", "an HTML page"),
        (IMAGES, lambda _: idx_bytes(DATA.train.labels), "not an IDX file of images"),
        (LABELS, lambda _: idx_bytes(DATA.train.labels[:29]), "30 images and 29 labels"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, name, damage, cause):
    path = write_idx(tmp_path, DATA) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FileError, match=f"{name}.*{cause}"):
        mnist.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "line 30.*truncated"),
        (lambda text: text + "1,x" + ",0" * 15, "line 31: 'x' is not a number"),
        (lambda text: text + "1,256" + ",0" * 15, "pixel 256 of example 31"),
        (lambda text: text + "-1" + ",0" * 16, "label -1 of example 31"),
        (lambda _: "0" + ",0" * 15, "none of labels"),
        (lambda text: text + "#DIV/0!" + ",0" * 16, "line 31: '#DIV/0!'"),
        (lambda _: "", "empty"),
    ],
)
def test_a_damaged_csv_file_is_named(tmp_path, damage, cause):
    path = write_csv(tmp_path) / "mnist_train.csv"
    path.write_text(damage(path.read_text()))
    with pytest.raises(FileError, match=cause):
        mnist.load(tmp_path)


def test_a_folder_with_no_set_half_a_set_or_two_is_refused(tmp_path):
    with pytest.raises(FileError, match="holds no"):
        mnist.load(tmp_path)
    (write_idx(tmp_path / "a", DATA) / LABELS).unlink()
    with pytest.raises(FileError, match="lacks the IDX labels"):
        mnist.load(tmp_path)
    write_idx(tmp_path / "b", DATA)
    with pytest.raises(FileError, match="several data sets"):
        mnist.load(tmp_path)


def test_named_pixels_are_put_in_order(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.csv").write_text("pixel10,label,pixel9\n200,3,100\n")
    np.testing.assert_equal(mnist.load(tmp_path).test, ([[100, 200]], [3]))


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "t").write_bytes(
        'Title;;\r\n\r\n"a";"b";\r\n"1,5"; 2;\r\n;;\r\n3;4;\r\n'.encode("utf-16")
    )
    names, rows = read_table(tmp_path / "t")
    assert (names, rows.tolist()) == (["a", "b"], [[1.5, 2], [3, 4]])


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ptxgym.files.archives.MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "bomb").write_bytes(gzip.compress(bytes(1001)))
    with pytest.raises(FileError, match="limit"):
        read_unpacked(tmp_path / "bomb")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves the made-up set on loopback, as the only mirror."""
    served = write_idx(tmp_path / "served", DATA, suffix=".gz", packed=True)
    checksums = {
        x.name: hashlib.md5(gzip.decompress(x.read_bytes())).hexdigest() for x in served.iterdir()
    }
    assert set(checksums) == set(download.CHECKSUMS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(download, "CHECKSUMS", checksums)
        monkeypatch.setenv("PTXGYM_MNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield served, server
        server.shutdown()


def test_a_download_is_cached_and_fetched_again_if_damaged(mirror, tmp_path):
    np.testing.assert_equal(mnist.load(), DATA)
    (tmp_path / "cache" / "mnist" / f"{LABELS}.gz").write_text("damaged")
    (mirror[0] / f"{IMAGES}.gz").unlink()
    np.testing.assert_equal(mnist.load(), DATA)


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror, tmp_path):
    (mirror[0] / f"{IMAGES}.gz").write_bytes(gzip.compress(b"something else"))
    with pytest.raises(FileError, match="checksum is wrong"):
        mnist.load()
    assert not list((tmp_path / "cache").rglob(f"*{IMAGES}*"))


def test_offline_it_says_how_to_supply_the_files(mirror):
    mirror[1].shutdown()
    mirror[1].server_close()
    with pytest.raises(FileError, match=f"cannot download.*--data DIR.*{IMAGES}"):
        mnist.load()


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("u2", 65535), ("i4", 255)])
def test_a_tiff_is_scaled_to_its_white(tmp_path, dtype, white):
    grey = np.array([[0, 0.2, 0.6, 1]])
    Image.fromarray((grey * white).astype(dtype)).save(path := tmp_path / "a.tiff")
    np.testing.assert_allclose(open_image(path).convert("L"), grey * 255, atol=1)


@pytest.mark.parametrize("values", [[-0.4, 2.8], [0, 3], [0, np.nan], [0, 1e5]])
def test_a_tiff_with_no_clear_white_is_refused(tmp_path, values):
    Image.fromarray(np.float32([values])).save(path := tmp_path / "a.tiff")
    with pytest.raises(FileError, match="which is white is unclear"):
        open_image(path)
