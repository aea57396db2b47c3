"""Each operation, in each type, has a kernel that assembles for each card and fits on it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from ptxgym import ptx_kernels
from ptxgym.attention_sim import simulate
from ptxgym.compiler import Target
from ptxgym.grammar.kernels import lower_kernel, parse_kernel
from ptxgym.grammar.kernels.opcodes import OPCODES
from ptxgym.nn_ptx import MLP
from ptxgym.nn_ptx.backend import programs
from ptxgym.nn_ptx.backend.operations import TYPES
from ptxgym.ptx_kernels.conv.algorithms import FAST_PATH
from ptxgym.runtime.toolchain import assemble, find_tool
from support.cards import SHARED_KIB, AssemblingCard
from support.h100 import program_of

# Each takes a quarter of a minute, so the ordinary tests take the oldest card alone.
ARCHES = [75, *(pytest.param(x, marks=pytest.mark.long) for x in (80, 86, 89, 100, 120))]
pytestmark = [
    pytest.mark.skipif(not find_tool("ptxas"), reason="needs ptxas"),
    pytest.mark.parametrize("arch", ARCHES),
]
PRECISIONS = {"fp16": "f2", "tf32": "f4", "split": "f4", "fp32": "f4", "fp64": "f8"}


def test_the_hand_written_kernels(arch):
    card = AssemblingCard(arch)
    for precision, dtype in PRECISIONS.items():
        a, x, weight = (
            card.empty(y, dtype) for y in [(2048, 2048), (8, 64, 28, 28), (64, 64, 3, 3)]
        )
        ptx_kernels.matmul(a, a, precision=precision)
        ptx_kernels.matmul(a[:1], a, precision=precision)
        ptx_kernels.conv2d(x, weight, algorithm=FAST_PATH, precision=precision)
    for dtype in ("f2", "f4", "f8"):
        x, row = card.empty((2, 64, 28, 64), dtype), card.empty(64, dtype)
        ptx_kernels.plus_bias(ptx_kernels.relu(ptx_kernels.softmax(x)), row)
        ptx_kernels.batch_norm(x, row, row, row, row)
        for pool in ("max", "avg", "adaptive_max", "adaptive_avg"):
            getattr(ptx_kernels, f"{pool}_pool2d")(x, 2)
    for dtype, shape in [
        (x, y) for x in ("f4", "f8") for y in [(30000, 3), (300, 64), (300, 1024)]
    ]:
        simulate(np.ones(shape, dtype), steps=1, device=card, noise=1)
    MLP.random((784, 256, 10), device=card).predict_proba(np.ones((3, 784), "f4"))
    assert len(card.launched) > 50


def test_every_opcode_of_the_kernel_language(arch):
    """Those of later cards are left out if they have no older form: the compiler uses none."""
    names = {"f": "R0", "i": "R1", "l": "R2", "d": "R3", "p": "P0"}
    rows = [x for x in OPCODES.values() if x.arch <= arch or x.older_ptx]
    body = "".join(f"{x.name} {', '.join(names[y] for y in x.types)};" for x in rows)
    start = "LDG R0, y[I0]; IMOV R1, 1; LMOV R2, 1; DMOV R3, 1.0; PMOV P0, 1;"
    kernel = parse_kernel(f"OUTPUT F32 y[32]; FOR.THREAD I0, 32 {{ {start} {body} }}")
    assert assemble(lower_kernel(kernel, arch=arch).ptx, arch)


def each_family(x, i):
    wide = x.to(torch.promote_types(x.dtype, torch.bfloat16))
    return (
        (x * x).flip(0).T.contiguous(),
        x.amax(0),
        x.argmax(1),
        x.cumsum(1),
        x.index_put((i,), x, accumulate=True)[i],
        x[:, :99].sort()[0],
        functional.dropout(wide.softmax(1).tanh()),
        functional.avg_pool1d(wide, 3) @ wide[:2, :13333].T,
    )


def test_the_compilers_kernels(monkeypatch, arch):
    monkeypatch.setattr(programs, "target_of", lambda _: Target(arch, 80, arch >= 90))
    texts = set()
    for dtype in TYPES.keys() - {torch.uint16, torch.uint32}:  # PyTorch only casts those.
        inputs = torch.ones(8, 40001, dtype=dtype), torch.arange(8)
        graph = make_fx(each_family, tracing_mode="fake")(*inputs)
        program = program_of(graph, inputs)
        assert not program.fallbacks
        texts |= {x.ptx for x in program.kernels}
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda x: assemble(x, arch), texts))
    assert any("cluster" in x for x in texts) == (arch >= 90)


def products(x, weight):
    flat = x.flatten(2)
    attended = torch.ops.ptxgym.attention(x, x, x, None, True, 0.1)[0]
    return functional.conv2d(x, weight).relu().amax(1), flat @ flat.mT, attended


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_compilers_products(monkeypatch, arch, dtype):
    target = Target(arch, 80, arch >= 90, SHARED_KIB[arch] << 10)
    monkeypatch.setattr(programs, "target_of", lambda _: target)
    inputs = torch.ones(2, 24, 40, 32, dtype=dtype), torch.ones(16, 24, 3, 3, dtype=dtype)
    graph = make_fx(products, tracing_mode="fake")(*inputs)
    program = program_of(graph, inputs)
    schedules = [y for x in program.kernels for y in x.schedule.split("; beside ")]
    assert sum(x.startswith(("matmul by", "attention by")) for x in schedules) == 3
    for kernel in program.kernels:
        assert assemble(kernel.ptx, arch) and kernel.shared <= target.shared_bytes
