"""Stand-ins for cards that the tests do not have."""

from ptxgym.grammar.ptx import parse_ptx
from ptxgym.runtime import Kernel, Module
from ptxgym.runtime.cpu import CpuDevice
from ptxgym.runtime.parameters import Signature
from ptxgym.runtime.toolchain import assemble

_SHARED_KIB = {75: 64, 80: 163, 86: 99, 90: 227, 120: 99}


class _Idle(Kernel):
    def _launch(self, *_):
        self.device.launched.append(self.name)


class _Assembled(Module):
    def variable(self, name):
        raise NotImplementedError

    def _kernel(self, signature):
        kernel = _Idle(self, signature)
        kernel.max_dynamic_shared = self.device.max_shared
        return kernel


class AssemblingCard(CpuDevice):
    """Takes a GPU's choices, assembles each kernel with ptxas, checks its launch, and runs none."""

    is_gpu = True

    def __init__(self, arch):
        super().__init__(1, False, None)
        self.arch, self.multiprocessors, self.launched = arch, 132, []
        self.max_shared = _SHARED_KIB[arch] << 10

    def tensor_map(self, array, box):
        assert array.pointer % 16 == array.shape[2] * array.dtype.itemsize % 16 == 0
        return bytes(128)

    def _load(self, ptx):
        assemble(ptx, f"{self.arch}a" if "sm_90a" in ptx else self.arch)
        return _Assembled(self, [Signature.of(x) for x in parse_ptx(ptx, bodies=False).entries])
