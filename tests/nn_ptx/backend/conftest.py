import re

import pytest
import torch

from ptxgym.grammar.kernels import parse_kernel
from ptxgym.grammar.kernels.entries import side_by_side
from ptxgym.grammar.kernels.lowering import entry_of
from ptxgym.nn_ptx.backend import accuracy, programs
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.ptx_kernels.loops import ROUTINES
from support.layers import moved


@pytest.fixture(autouse=True)
def fresh(cpu, monkeypatch):
    """CPU tensors run in the checking mode."""
    monkeypatch.setattr("ptxgym.compiler.executable.loading.shared_device", lambda _: cpu)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def place(device):
    if device.is_gpu and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return device.location


@pytest.fixture
def hopper(device):
    if device.is_gpu and device.arch != 90:
        pytest.skip("needs Hopper")


@pytest.fixture
def mesh(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def _reparse(kernel, arch):
    """Its text lowers to its PTX again, but for the prefetches before an early start's wait."""
    parsed = [*map(parse_kernel, kernel.sass.split("\n\n"))]
    assert "\n".join(map(str, parsed)) == kernel.sass
    entries = [entry_of(x, arch=arch, routines=ROUTINES) for x in parsed]
    whole = side_by_side(entries, is_coherent=kernel.overlaps)
    ptx = (whole.overlapping() if kernel.overlaps else whole).lowered(kernel.name).ptx
    found, prefetches = re.subn(r"(?s) *\{ \.reg \.b32 %block.*fetched: }\n", "", kernel.ptx)
    assert found == (ptx.replace(".version 7.8", ".version 8.0") if prefetches else ptx)


@pytest.fixture
def agrees(place):
    """Holds a function to eager PyTorch, strictly, and returns its kernels."""

    def check(function, *inputs, dynamic=False, reparse=False, **options):
        inputs = [moved(x, place) if isinstance(x, torch.Tensor) else x for x in inputs]
        settings = {"options": {"strict": True} | options, "dynamic": dynamic, "fullgraph": True}
        compiled = torch.compile(function, backend="ptxgym", **settings)
        with recording() as ran:
            accuracy.check_call(function, compiled, inputs, options.get("atol", 0))
        kernels = [kernel for program, _ in ran for kernel in program.kernels]
        for kernel in kernels * reparse:
            _reparse(kernel, programs.target_of(place).arch)
        return kernels

    return check
