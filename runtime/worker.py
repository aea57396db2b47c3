"""The process behind `Isolated`. It compiles, loads and launches what arrives on standard input."""

import contextlib
import functools
import gc
import queue
import re
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from . import Device, DeviceArray, LaunchError, Module, PtxError, TimeLimitError, open_device
from .children import Message, listen_to_parent
from .hard_data import unwritten
from .toolchain import ToolError, compile_without_toolkit

if TYPE_CHECKING:
    from .cpu.launcher import Launcher

MEMORY_BYTES = 4 << 30  # of a confined worker on the CPU device
_ADDRESS = re.compile(r"at address (0x[0-9a-f]+)(, offset -?\d+ in an argument of \d+ bytes)?")
_BYTE = np.dtype(np.uint8)
Request = dict[str, Any]
Arrays = dict[str, DeviceArray]


def _bound(module: Module, call: list[Any], arrays: Arrays) -> Callable[[], None]:
    kernel, arguments, grid, block, shared = call
    values = (arrays[x] if isinstance(x, str) else x for x in arguments)
    return functools.partial(module.kernel(kernel), *values, grid=grid, block=block, shared=shared)


def _all_of(module: Module, calls: list[list[Any]], arrays: Arrays) -> Callable[[], object]:
    launches = [_bound(module, call, arrays) for call in calls]
    return lambda: [launch() for launch in launches]


@contextlib.contextmanager
def _naming(arrays: Arrays) -> Iterator[None]:
    """A fault's address becomes an element of the nearest array, if the arrays have names."""

    def element(found: re.Match[str]) -> str:
        address = int(found[1], 16)
        gaps = {
            name: max(x.pointer - address, address - x.pointer - x.nbytes)
            for name, x in arrays.items()
        }
        array = arrays[name := min(gaps, key=gaps.__getitem__)]
        index = (address - array.pointer) // array.dtype.itemsize
        if name.isdigit() or abs(index) > array.size + (1 << 32):
            return found[0]
        if "out of bounds" in found.string:
            return f"at {name}[{index}], outside {name}, which has {array.size:,} elements"
        if "read-only" in found.string and not array.writable:
            return f"at {name}[{index}]: it writes to {name}"
        return f"at {name}[{index}]"

    try:
        yield
    except LaunchError as error:
        if error.line and arrays:
            error.args = (_ADDRESS.sub(element, str(error)),)
        raise


class Runner:
    """Holds the module that was loaded last. Each public method answers one kind of request."""

    def __init__(self, device_for_module: Callable[[], Device]) -> None:
        self._open = device_for_module
        self._loaded: Module | None = None

    def answer(self, request: Request, arrays: list[np.ndarray]) -> Message:
        try:
            return getattr(self, request["action"])(request, arrays)
        except TimeLimitError:
            raise
        except (PtxError, LaunchError, MemoryError) as error:
            line = getattr(error, "line", None)
            cause = str(error) or "it is out of memory"
            return {"error": cause, "in_ptx": isinstance(error, PtxError), "line": line}, []

    @property
    def _module(self) -> Module:
        assert self._loaded
        return self._loaded

    @property
    def _launcher(self) -> "Launcher":
        return self._module.launcher  # pyright: ignore[reportAttributeAccessIssue]

    def compile(self, request: Request, _: list[np.ndarray]) -> Message:
        try:
            compiled = compile_without_toolkit(
                request["source"], request["arch"], request["kernels"]
            )
        except ToolError as error:
            return {"missing": str(error)}, []
        return compiled._asdict(), []

    def load(self, request: Request, _: list[np.ndarray]) -> Message:
        self._loaded = None
        self._loaded = self._open().load(request["ptx"])
        for name in request["kernels"]:
            self._loaded.kernel(name)
        return {}, []

    def _placed(
        self, request: Request, arrays: list[np.ndarray]
    ) -> tuple[list[DeviceArray], Arrays]:
        """The whole arrays that came with the request, and all that its calls can name."""
        device = self._module.device
        whole, named = list(map(device.to_device, arrays)), Arrays()
        for (name, (skip, writable)), array in zip(request["arrays"].items(), whole, strict=True):
            named[name] = array[skip:]
            named[name].writable = writable
        for name, (dtype, count) in request["scratch"].items():
            named[name] = device.to_device(unwritten(count, dtype))
        return whole, named

    def run(self, request: Request, arrays: list[np.ndarray]) -> Message:
        module, calls = self._module, request["calls"]
        whole, named = self._placed(request, arrays)
        reply = {
            "seconds": [],
            "registers": getattr(module.kernel(calls[0][0]), "registers", 0),
            "counts": [],
        }
        with _naming(named):
            if request["counted"]:
                reply["counts"] = [self._launcher.counted(_bound(module, x, named)) for x in calls]
            elif request["repeats"]:
                reply["seconds"] = module.device.time(
                    _all_of(module, calls, named), request["repeats"]
                )
            else:
                _all_of(module, calls, named)()
        return reply, [array.numpy() for array in whole]

    def try_blocks(self, request: Request, arrays: list[np.ndarray]) -> Message:
        _, named = self._placed(request, arrays)
        for number in request["blocks"] or [None]:
            with _naming(named), self._launcher.running_only(number, request["races_only"]):
                _all_of(self._module, request["calls"], named)()
        return {}, []

    def sample(self, request: Request, arrays: list[np.ndarray]) -> Message:
        launcher, fuel, named = self._launcher, request["fuel"], Arrays()
        pointers = launcher.counters.folded(arrays)
        for (name, count), values, pointer in zip(
            request["arrays"].items(), arrays, pointers, strict=True
        ):
            named[name] = DeviceArray(self._module.device, pointer, (count,), values.dtype, None)
        samples = []
        for call, blocks in zip(request["calls"], request["blocks"], strict=True):
            launch, counts = _bound(self._module, call, named), []
            for number in blocks:
                with _naming(named), launcher.running_only(number):
                    counts.append(launcher.counted(launch, fuel))
                is_enough = len(counts) > 1 and 8 * sum(x["steps"] for x in counts) > fuel
                if is_enough or not counts[-1]["is_finished"]:
                    break
            samples.append(counts)
        return {"samples": samples}, []

    def outcomes(self, _request: Request, _: list[np.ndarray]) -> Message:
        return {"outcomes": self._launcher.outcomes.taken() if self._loaded else []}, []

    def time(self, request: Request, _: list[np.ndarray]) -> Message:
        device = self._module.device
        with device.borrowed(request["memory"]) as start:
            named = {
                name: DeviceArray(device, start + offset, (size,), _BYTE, None)
                for name, (offset, size) in request["arrays"].items()
            }
            return {"seconds": device.time_cold(_all_of(self._module, request["calls"], named))}, []


def _confined_cpu(check: bool) -> Callable[[], Device]:
    """Each module gets a new device, so that no shared, local or global memory is handed on."""
    from .cpu.device import CpuDevice

    if sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(
            resource.RLIMIT_DATA, (MEMORY_BYTES if most < 0 else min(most, MEMORY_BYTES), most)
        )
    CpuDevice(1, check, None)  # It loads the scheduler, before the first answer's time runs.
    gc.freeze()  # A collection then takes next to no time.

    def renewed() -> Device:
        gc.collect()
        return CpuDevice(1, check, None, counts=True)

    return renewed


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # They are the parent's to handle.
        signal.signal(number, signal.SIG_IGN)
    requests: queue.Queue[Message] = queue.Queue()
    reply = listen_to_parent(requests.put)
    location, *options = sys.argv[1:]
    if location == "cpu" and "confined" in options:
        runner = Runner(_confined_cpu("check" in options))
    else:
        device = open_device(location, check="check" in options)
        runner = Runner(lambda: device)
    reply({})
    while True:
        reply(*runner.answer(*requests.get()))


if __name__ == "__main__":
    main()
