"""Each reader takes a damaged file, or refuses it with its own kind of error."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest

from ptxgym.envs import KERNELS, TaskError
from ptxgym.envs.tasks.examples import with_examples
from ptxgym.files import FileError, read_npy, read_npz, read_table, read_text
from ptxgym.grammar import Language, SassError, lower
from ptxgym.grammar.kernels import lower_kernel, parse_kernel
from ptxgym.grammar.ptx import PtxError
from ptxgym.nn_ptx.mnist.idx import read_idx
from ptxgym.nn_ptx.slices.config import Config
from ptxgym.runtime.cpu.image import translate
from support.digits import idx_bytes
from support.mutation import mutated

FIXTURES, MATMUL = Path(__file__).parent / "fixtures", KERNELS["matmul"]
IDX = idx_bytes(np.arange(18).reshape(2, 3, 3))
KERNEL = b"""SHARED S0[8];
FOR.GRID I0, m { FOR.THREAD I3, 8 { FOR.GRID I1, n / 8 { MOV R0, 0.0; STS S0[I3], R0; BAR;
  FOR I2, k { LDG R1, A[I0, I2]; @(8*I1 + I3 < n) LDG R2, B[I2, 8*I1 + I3]; FFMA R0, R1, R2, R0; }
  @(8*I1 + I3 < n) STG C[I0, 8*I1 + I3], R0; } } }"""


def saved(save):
    save(buffer := io.BytesIO(), np.eye(3))
    return buffer.getvalue()


READERS = {
    "sass": (
        b"ISETP.LT P0, R0, 1; /* c */\n@!P0 LOP3.LUT R1, R0, -2, 1.5, 0xca; // d\nRET R1;",
        lambda path: lower(Language().parse(read_text(path)), 1, 1),
    ),
    "kernel": (
        KERNEL,
        lambda path: lower_kernel(parse_kernel(read_text(path)), MATMUL.shapes, MATMUL.sizes),
    ),
    "ptx": ((FIXTURES / "run_v1/best.ptx").read_bytes(), lambda path: translate(read_text(path))),
    "idx": (IDX, lambda path: read_idx(path, 3)),
    "gzip": (gzip.compress(IDX, mtime=0), lambda path: read_idx(path, 3)),
    "matrices": (
        b"1 2\n3 4\n\n# B\n1, 0\n0, 1\n\n1 2\n3 4.0\n",
        lambda x: with_examples(MATMUL, x),
    ),
    "table": (b'word,x,y\n"a",1.5,2\nb,-3,4e2\nc,5,6\n', lambda x: read_table(x, labelled=True)),
    "yaml": (b"# a\nlr: 1e-2\nepochs: 3\nout: 'runs'\n", Config.read),
    "npy": (saved(np.save), read_npy),
    "npz": (saved(np.savez), read_npz),
    "packed npz": (saved(np.savez_compressed), read_npz),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", READERS)
def test_a_mutated_file_is_read_or_refused(kind, tmp_path):
    (sample, read), path, outcomes = READERS[kind], tmp_path / "file", set()
    path.write_bytes(sample)
    read(path)
    for data in mutated(sample, 300):
        path.write_bytes(data)
        try:
            read(path)
            outcomes.add("read")
        except (FileError, SassError, PtxError, TaskError):
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
