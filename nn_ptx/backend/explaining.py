"""Shows the kernels that a function becomes, and on a GPU how long each takes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.utils import graph_break_reasons

from ...compiler.executable.executable import CompiledKernel
from ...files import duration, markdown_table
from ...runtime import prepared
from . import entry
from .compiled import listeners
from .options import FallbackWarning
from .programs import Program
from .running.timing import call_times, kernel_seconds
from .trees import copies, flattened, is_plain, tensors_in

_REACHED = 0.9  # of the memory's peak, by the best copies
# By one of an H100's multiprocessors in a second, in the fastest large matmuls that we have timed.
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
        names = ["Kernel", "Operations", "Schedule", "Bytes", "Time", "Floor"]
        columns = 6 if any(kernel.seconds for kernel in self.kernels) else 4
        rows = []
        for number, kernel in sorted(enumerate(self.kernels), key=lambda x: -_above_floor(x[1])):
            work = ", ".join(kernel.operations), kernel.schedule, f"{kernel.bytes_moved:,}"
            times = (duration(x) if x else "" for x in (kernel.seconds, kernel.floor_seconds))
            rows.append([str(number), *work, *times][:columns])
        return names[:columns], rows

    @property
    def notes(self) -> list[str]:
        lists = {
            "Left to PyTorch": self.fallbacks,
            "The whole call": [f"{name} {duration(x)}" for name, x in self.seconds.items()],
        }
        return [f"{title}: {', '.join(items)}" for title, items in lists.items() if items]

    def __str__(self) -> str:
        return "\n\n".join([markdown_table(*self.rows), *self.notes])

    __repr__ = __str__


@contextlib.contextmanager
def recording(keep_inputs: bool = False) -> Iterator[list[tuple[Program, Any]]]:
    """Collects each compiled graph that runs within it, with copies of its inputs if asked."""
    ran: list[tuple[Program, Any]] = []

    def listener(program: Program, inputs: Sequence[Any]) -> None:
        ran.append((program, copies(inputs) if keep_inputs else None))

    listeners.append(listener)
    try:
        yield ran
    finally:
        listeners.remove(listener)


def floor_seconds(device: str, size: int, multiplications: int = 0, precision: str = "") -> float:
    """For moving so many bytes, or on Hopper for the multiplications, if those take longer."""
    card = prepared.card(torch.device(device).index)
    rate = _MULTIPLICATIONS.get(precision, 0) * card.multiprocessors * (card.arch == 90)
    return max(size / (_REACHED * card.peak_bytes_a_second), multiplications / rate if rate else 0)


def _timed_kernels(program: Program, inputs: list[Any]) -> list[CompiledKernel]:
    kernels = []

    def around(kernel: CompiledKernel, launch: prepared.Launch) -> prepared.Launch:
        def timed(stream: int, *pointers: int) -> None:
            if kernel.device == "cpu":
                launch(stream, *pointers)
                kernels.append(kernel)
                return
            seconds = kernel_seconds(kernel.device, launch, pointers)
            work = kernel.bytes_moved, kernel.multiplications, kernel.precision
            floor = floor_seconds(kernel.device, *work)
            kernels.append(dataclasses.replace(kernel, seconds=seconds, floor_seconds=floor))

        return timed

    program.load(around)(inputs)
    return kernels


class _Backups:
    """Keeps the tensors that a function reaches by itself, through a closure or a global."""

    def __init__(self, own: Iterable[torch.Tensor]) -> None:
        self._known = {id(x): x for x in own}
        self._kept: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor, Any]] = []

    def backend(self, graph: Any, examples: Sequence[Any], **options: Any) -> Callable[..., Any]:
        run = entry.compile_graph(graph, examples, **options)

        def keeping(*inputs: Any) -> Any:
            for x in inputs:
                if is_plain(x) and x.is_leaf and id(x) not in self._known:
                    self._known[id(x)] = x
                    self._kept.append((x, x.data, flattened(x).clone(), x.grad))
                    x.grad = None if x.grad is None else x.grad.clone()
            return run(*inputs)

        return keeping

    def restore(self) -> None:
        for x, data, values, gradient in reversed(self._kept):
            with torch.inference_mode(x.is_inference()):
                x.data = data
                if not torch.equal(flattened(data), values):
                    flattened(data).copy_(values)
                x.grad = gradient


def _distinct(breaks: Sequence[Any]) -> list[str]:
    """Their reasons. Dynamo meets a break again in each frame that leads to it."""
    reasons: dict[Any, str] = {}
    for x in breaks:
        line = tuple((frame.filename, frame.lineno) for frame in x.user_stack[-1:])
        reasons.setdefault(line, x.reason.strip().partition("\n")[0])
    return list(reasons.values())


def explain(function: Callable[..., Any], *inputs: Any, **options: Any) -> Explanation:
    """Compiles a function or a module for these inputs. It leaves both as they were."""
    function, inputs = copies((function, inputs))
    tensors = tensors_in((function, inputs)).values()
    cards = {tensor.device for tensor in tensors if tensor.is_cuda}
    backups = _Backups(tensors)
    compile = functools.partial(torch.compile, dynamic=False)
    compiled = compile(entry.in_new_frame(function), backend=backups.backend, options=options)
    with contextlib.ExitStack() as stack:
        stack.callback(backups.restore)
        stack.enter_context(torch.random.fork_rng(cards))
        stack.enter_context(entry.without_limits())
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FallbackWarning))
        with recording(keep_inputs=bool(cards)) as ran:
            earlier = len(graph_break_reasons)
            compiled(*inputs)
            breaks = _distinct(graph_break_reasons[earlier:])
        kernels, seconds = [], {}
        for program, given in ran:
            kernels += _timed_kernels(program, given) if given else program.kernels
        for card in cards:
            ways = {"ptxgym": compiled, "eager": function}
            for name, way in (ways | {"Inductor": compile(entry.in_new_frame(function))}).items():
                with contextlib.suppress(RuntimeError):  # Inductor needs Triton.
                    seconds |= call_times(card, {name: functools.partial(way, *inputs)})
    fallbacks = dict.fromkeys(name for program, _ in ran for name, _ in program.fallbacks)
    fallbacks |= dict.fromkeys(f"a graph break ({x})" for x in breaks)
    return Explanation(kernels, list(fallbacks), seconds)
