"""Gives the command input past each limit, under a cap on memory, and prints what it says.

`python -m support.oversized DIR` also shows how long each refusal took.
"""

import contextlib
import gzip
import io
import json
import os
import resource
import struct
import sys
import time
import zipfile
from pathlib import Path

from .kernels import HEADER

MEMORY = 4 * 10**9
_APPLY = HEADER + ".entry apply(.param .u64 a, .param .u64 b, .param .u32 n) { .reg .b32 %r; "
_TASK = "from ptxgym.envs import *\ntask = "
_IMAGES = "t10k-images-idx3-ubyte"


def _ptx(body, before=""):
    return (_APPLY.replace(".entry", before + ".entry") + body + " }").encode()


def _bomb(filler):
    return gzip.compress(filler * (1 << 24), 1) * 300


def _archive(header, size):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header)
        archive.filelist[0].file_size = size or archive.filelist[0].file_size
    return buffer.getvalue()


def _idx(*shape):
    return struct.pack(">4I", 0x803, *shape)


_CALLS = ".func f0() { .reg .b32 %r; mov.b32 %r, 1; }" + "".join(
    f".func f{n + 1}() {{ call f{n}; call f{n}; }}" for n in range(40)
)
_HUGE = b"{'descr': '<f8', 'fortran_order': False, 'shape': (99999999999, 3)}"
_CHECK, _POINTS = "check abs {} --device cpu", "simulate {} --device cpu"
_DIGITS = "mnist infer --weights WEIGHTS --data . --device cpu"
# A file's name, its contents, the command, and a part of the refusal.
CASES = [
    ("long.ptx", lambda: b" " * (17 << 20), _CHECK, "limit of 16,777,216 bytes"),
    ("many.ptx", lambda: _ptx("mov.b32 %r, 1;" * 10**6), _CHECK, "limit of 250,000 statements"),
    (
        "marks.ptx",
        lambda: _ptx("mov.b32 %r, 1" + "+1" * (7 << 20) + ";"),
        _CHECK,
        "5,000,000 tokens",
    ),
    ("scopes.ptx", lambda: _ptx("{" * 10**5 + "}" * 10**5), _CHECK, "limit of 64"),
    ("sums.ptx", lambda: _ptx("mov.b32 %r, " + "(" * 10**5), _CHECK, "limit of 64"),
    ("calls.ptx", lambda: _ptx("call f40;", _CALLS), _CHECK, "200,000"),
    ("data.ptx", lambda: _ptx("", ".global .b8 x[99999999999];"), _CHECK, "4,294,967,296 bytes"),
    ("long.sass", lambda: b"MOV R1, R0;" * 10**5, _CHECK, "262,144 characters"),
    ("deep.sass", lambda: b"FOR I0, 2 {" * 10**4, "check matmul {} --device cpu", "limit of 32"),
    ("wide.py", lambda: f"{_TASK}Task(abs, [U32()] * 9, [U32()])".encode(), "train {}", "1 to 8"),
    ("none", bytes, "train matmul --sizes 99999", "limit of 268,435,456 elements"),
    ("none", bytes, "simulate -n 1000000000", "limit of 2,147,418,112"),
    (_IMAGES, lambda: _idx(2**32 - 1, 2**32 - 1, 28), _DIGITS, "limit of 1,073,741,824"),
    (_IMAGES, lambda: _idx(0, 2**32 - 1, 2**32 - 1), _DIGITS, "limit of 1,073,741,824"),
    (_IMAGES, lambda: gzip.compress(_idx(1, 28, 28)) + _bomb(b"\0"), _DIGITS, "limit of 1,073,"),
    ("lines.csv", lambda: gzip.compress(b"1\n" * 10**7, 1), _POINTS, "limit of 8,388,608 lines"),
    ("line.csv", lambda: b"1," * 10**7, _POINTS, "limit of 1,048,576 characters"),
    ("bomb.npz", lambda: _archive(_HUGE, 5 << 30), _POINTS, "more than 1,073,741,824"),
    ("liar.npz", lambda: _archive(_HUGE, 0), _POINTS, "damaged"),
    ("long.txt", lambda: b"1 " * (9 << 20), "train matmul --examples {}", "limit of 16,777,216"),
]


def main():
    weights = Path(__file__).parents[1].absolute() / "fixtures" / "weights_v1.npz"
    os.chdir(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    from ptxgym import cli

    Path("t10k-labels-idx1-ubyte").touch()
    for name, contents, command, _ in CASES:
        Path(name).write_bytes(contents())
        words = [str(weights) if x == "WEIGHTS" else x for x in command.format(name).split()]
        with contextlib.redirect_stderr(said := io.StringIO()):
            start, status = time.monotonic(), cli.main(words)
        print(json.dumps([status, round(time.monotonic() - start, 1), said.getvalue()]), flush=True)


if __name__ == "__main__":
    main()
