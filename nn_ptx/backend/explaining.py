"""Shows the kernels that a function becomes, and on a GPU how long each takes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.utils import graph_break_reasons
from torch.utils._pytree import tree_leaves

from ...files import duration, markdown_table
from ...runtime import prepared
from . import entry
from .accuracy import copies
from .kernels import CompiledKernel
from .options import FallbackWarning
from .programs import Program
from .timing import call_times, kernel_seconds

_REACHED = 0.9  # of the memory's peak, by the best copies
# By one of an H100's multiprocessors in a second, in the fastest large products that we have timed.
_MULTIPLICATIONS = {"f16": 2.84e12, "bf16": 2.84e12, "tf32": 1.31e12, "split": 4.85e11}
_MULTIPLICATIONS |= {"f64": 2.4e11}


def _above_floor(kernel: CompiledKernel) -> float:
    return (kernel.seconds or 0) - (kernel.floor_seconds or 0)


@dataclasses.dataclass
class Explanation:
    """What `explain` found. It prints as a table."""

    kernels: list[CompiledKernel]
    """in order, each with `operations`, `schedule`, `sass`, `ptx`, `seconds` and `floor_seconds`"""
    fallbacks: list[str]
    """the operations that are left to PyTorch, and the graph breaks"""
    seconds: dict[str, float]
    """on a GPU, of the whole call: under ptxgym, eager and Inductor"""

    @property
    def rows(self) -> tuple[list[str], list[list[str]]]:
        timed = any(x.seconds for x in self.kernels)
        rows = [
            [str(n), ", ".join(x.operations), x.schedule, f"{x.bytes_moved:,}"]
            + [duration(y) if y else "" for y in (x.seconds, x.floor_seconds)] * timed
            for n, x in sorted(enumerate(self.kernels), key=lambda x: -_above_floor(x[1]))
        ]
        return ["Kernel", "Operations", "Schedule", "Bytes", *["Time", "Floor"] * timed], rows

    @property
    def notes(self) -> list[str]:
        found = {
            "Left to PyTorch": self.fallbacks,
            "The whole call": [f"{name} {duration(x)}" for name, x in self.seconds.items()],
        }
        return [f"{title}: {', '.join(items)}" for title, items in found.items() if items]

    def __str__(self) -> str:
        return "\n\n".join([markdown_table(*self.rows), *self.notes])

    __repr__ = __str__


@contextlib.contextmanager
def recording(keep_inputs: bool = False) -> Iterator[list[tuple[Program, Any]]]:
    """Collects each compiled graph that runs within it, with copies of its inputs if asked."""
    found: list[tuple[Program, Any]] = []

    def listener(program: Program, inputs: Sequence[Any]) -> None:
        found.append((program, copies(inputs) if keep_inputs else None))

    entry.listeners.append(listener)
    try:
        yield found
    finally:
        entry.listeners.remove(listener)


def floor_seconds(device: str, size: int, multiplications: int = 0, precision: str = "") -> float:
    """For moving so many bytes, or on Hopper for the multiplications, if those take longer."""
    card = prepared.card(torch.device(device).index)
    rate = _MULTIPLICATIONS.get(precision, 0) * card.multiprocessors * (card.arch == 90)
    return max(size / (_REACHED * card.peak_bytes_a_second), multiplications / rate if rate else 0)


def _timed(kernel: CompiledKernel, launch: prepared.Launch) -> prepared.Launch:
    def measured(_stream: int, *pointers: int) -> None:
        work = kernel.bytes_moved, kernel.multiplications, kernel.precision
        kernel.seconds = kernel_seconds(kernel.device, launch, pointers)
        kernel.floor_seconds = floor_seconds(kernel.device, *work)

    return launch if kernel.device == "cpu" else measured


def explain(function: Callable[..., Any], *inputs: Any, **options: Any) -> Explanation:
    """Compiles a function or a module for these inputs, and runs it on copies of them."""
    tensors = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
    backend = functools.partial(entry.compile_graph)  # A new one, so that Dynamo traces again.
    compiled = torch.compile(function, backend=backend, options=options, dynamic=False)
    # PyTorch would stop compiling a function that has been explained at eight sizes.
    limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
    with torch._dynamo.config.patch(limits), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        with recording(keep_inputs=any(x.is_cuda for x in tensors)) as ran:
            earlier = len(graph_break_reasons)
            compiled(*copies(inputs))
            breaks = [x.reason.strip().partition("\n")[0] for x in graph_break_reasons[earlier:]]
        for program, given in ran:
            if given:
                program.load(_timed)(given)
        programs, seconds = [program for program, _ in ran], {}
        for device in {x.device for x in tensors if x.is_cuda}:
            inductor, given = torch.compile(function, dynamic=False), copies(inputs)
            for name, way in {"ptxgym": compiled, "eager": function, "Inductor": inductor}.items():
                with contextlib.suppress(RuntimeError):  # Inductor needs Triton.
                    seconds |= call_times(device, {name: functools.partial(way, *given)})
    fallbacks = dict.fromkeys(name for x in programs for name, _ in x.fallbacks)
    fallbacks |= dict.fromkeys(f"a graph break ({x})" for x in breaks)
    return Explanation([y for x in programs for y in x.kernels], list(fallbacks), seconds)
