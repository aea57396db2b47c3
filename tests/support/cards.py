"""Stand-ins for cards that the tests do not have."""

import io

from elftools.elf.elffile import ELFFile

from ptxgym.grammar.ptx import parse_ptx
from ptxgym.runtime import Kernel, Module, prepared
from ptxgym.runtime.cpu.device import CpuDevice
from ptxgym.runtime.cuda import CudaDevice
from ptxgym.runtime.parameters import Signature
from ptxgym.runtime.toolchain import assemble

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class _Idle(Kernel):
    def _launch(self, *_):
        self.device.launched.append(self.name)


class _Assembled(Module):
    def variable(self, name):
        raise NotImplementedError

    def _kernel(self, signature):
        kernel = _Idle(self, signature)
        kernel.max_dynamic_shared = self.device.max_shared - self.static_shared
        return kernel


class AssemblingCard(CpuDevice):
    """Takes a GPU's choices, assembles each kernel with ptxas, checks its launch, and runs none."""

    is_gpu = True

    def __init__(self, arch):
        super().__init__(1, False, None)
        self.arch, self.multiprocessors, self.launched = arch, 132, []
        self.max_shared = SHARED_KIB[arch] << 10

    def encode_map(self, described, pointer):
        assert not any(x % 16 for x in (pointer, *described.strides))
        return bytes(128)

    def _load(self, ptx):
        cubin = assemble(ptx, f"{self.arch}a" if "sm_90a" in ptx else self.arch)
        module = _Assembled(self, [Signature.of(x) for x in parse_ptx(ptx, bodies=False).entries])
        sections = ELFFile(io.BytesIO(cubin)).iter_sections()
        sizes = (x["sh_size"] for x in sections if x.name.startswith(".nv.shared."))
        module.static_shared = max(sizes, default=0)
        return module


def hold_to(patch, arch):
    """Has every real GPU keep to an older card's instructions and shared memory."""
    held = {
        CudaDevice: {"max_shared": SHARED_KIB[arch] << 10},
        prepared.Card: {"largest_cluster": 1, "shared_bytes": SHARED_KIB[arch] << 10},
    }
    for type_, fields in held.items():

        def opened(self, *arguments, real=type_.__init__, fields=fields):
            real(self, *arguments)
            vars(self).update(fields, arch=arch)

        patch.setattr(type_, "__init__", opened)
