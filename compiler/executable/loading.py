"""Loads an executable's kernels on their devices."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ...grammar.kernels.entries import FAILED_ASSERTION
from ...ptx_kernels.launching import shared_device
from ...runtime import LaunchError, prepared
from ...runtime.device import usable_cores
from .executable import CompiledKernel
from .replaying import KernelGraph


class IndexOutOfRangeError(IndexError, RuntimeError):
    """A kernel on the CPU device met an index out of range. PyTorch raises either kind."""


def load(kernel: CompiledKernel) -> prepared.Launch:
    if kernel.device != "cpu":
        card = prepared.card_at(kernel.device)
        return card.prepare(kernel.ptx, kernel.name, kernel.shape, len(kernel.sizes))
    device = shared_device("cpu")
    launch = prepared.on_device(device, device.load(kernel.ptx), kernel.shape, kernel.sizes)

    def checked(*arguments: int) -> None:
        try:
            launch(*arguments)
        except LaunchError as error:
            if "assertion" not in str(error):
                raise
            cause = f"{FAILED_ASSERTION} in the kernel of {', '.join(kernel.operations)}"
            raise IndexOutOfRangeError(cause) from None

    return checked


def graph_of(kernels: Sequence[CompiledKernel], arguments: list[list[int]]) -> KernelGraph:
    card = prepared.card_at(kernels[0].device)
    return card.graph([(kernel.ptx, kernel.name, kernel.shape) for kernel in kernels], arguments)


def loaded(kernels: Sequence[CompiledKernel]) -> list[prepared.Launch]:
    on_gpu = any(kernel.device != "cpu" for kernel in kernels)
    distinct = {(kernel.ptx, kernel.device): kernel for kernel in kernels}.values()
    with ThreadPoolExecutor(usable_cores() if on_gpu else 1) as pool:
        first = dict(zip(map(id, distinct), pool.map(load, distinct), strict=True))
    # The others come afterwards, and so find their machine code ready.
    return [first.get(id(kernel)) or load(kernel) for kernel in kernels]


def unload_unused(kernels: Sequence[CompiledKernel]) -> None:
    """On the cards of these kernels, unloads those that no launch or graph holds any more."""
    for device in {kernel.device for kernel in kernels} - {"cpu"}:
        prepared.card_at(device).unload_unused()
