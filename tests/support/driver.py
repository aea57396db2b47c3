"""A stand-in for PyCUDA's driver, which refuses what NVIDIA's documentation says that one refuses.

Its kernels run on the CPU device. Only this process sees it, as with a card in exclusive mode.
"""

import ctypes
import re
import sys
import time
from types import SimpleNamespace

from ptxgym.runtime import cuda, isolated, open_device


class Error(Exception):
    pass


class _Event:
    def record(self):
        self.moment = time.perf_counter()
        return self

    def synchronize(self):
        return self

    def query(self):
        return True

    def time_since(self, earlier):
        return 1000 * (self.moment - earlier.moment)


class _Memory:
    def __init__(self, array):
        self.array = array

    def __int__(self):
        return self.array.pointer


def _nothing(*_):
    pass


def _function(kernel):
    def launch(grid, block, _stream, packed=b"", shared_size=0):
        kernel._launch(packed, [], grid, block, shared_size)

    settings = {"prepare": _nothing, "set_attribute": _nothing}
    return SimpleNamespace(**settings, prepared_async_call=launch, num_regs=32, shared_size_bytes=0)


def install(monkeypatch, arches, version=13000, newest_ptx="9.0"):
    """Cards of these architectures, under a driver of a CUDA version."""
    cpu, context = open_device("cpu"), dict.fromkeys(("push", "pop", "synchronize"), _nothing)

    class Card:
        multiprocessor_count, max_threads_per_multiprocessor = 1, 1024
        count = staticmethod(lambda: len(arches))

        def __init__(self, index):
            self.compute_capability = lambda: divmod(arches[index], 10)
            self.name = lambda: f"Stand-in {index}"
            self.retain_primary_context = lambda: SimpleNamespace(**context)
            self.get_attribute = lambda value: value

    def load(text):
        ptx = text[:-1].decode()
        if (own := re.search(r"\.version (\S+)", ptx)[1]) > newest_ptx:
            raise Error(f"line 1; fatal : Unsupported .version {own}; current is '{newest_ptx}'")
        if int(re.search(r"\.target sm_(\d+)", ptx)[1]) > max(arches):
            raise Error("a PTX JIT compilation failed")
        module = cpu.load(ptx)
        return SimpleNamespace(get_function=lambda name: _function(module.kernel(name)))

    attributes = {
        "CLOCK_RATE": 10**6,
        "COMPUTE_MODE": 3,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 65536,
    }
    driver = SimpleNamespace(
        init=_nothing,
        get_driver_version=lambda: version,
        Device=Card,
        Event=_Event,
        Error=Error,
        MemoryError=MemoryError,
        device_attribute=SimpleNamespace(**attributes),
        function_attribute=SimpleNamespace(MAX_DYNAMIC_SHARED_SIZE_BYTES=0),
        module_from_buffer=load,
        mem_alloc=lambda size: _Memory(cpu.empty(size, "u1")),
        memcpy_htod=cpu.copy_in,
        memcpy_dtoh=lambda target, pointer: cpu.copy_out(pointer, target),
        memset_d8=ctypes.memset,
    )
    monkeypatch.setitem(sys.modules, "pycuda.driver", driver)
    monkeypatch.setattr(cuda, "_started_in", [])
    monkeypatch.setattr(cuda, "has_driver", lambda: True)
    monkeypatch.setattr(isolated, "is_unshared", isolated.is_unshared.__wrapped__)
