"""Shows the kernels that a function becomes, and on a GPU how long each takes."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.utils import graph_break_reasons

from ...compiler.executable.executable import CompiledKernel, Launch
from ...files import duration, markdown_table
from ...runtime import prepared
from . import entry
from .compiled import listeners
from .options import FallbackWarning, Options
from .programs import Program
from .running.timing import call_times, kernel_seconds
from .trees import copies, flattened, is_plain, tensors_in

_REACHED = 0.9  # of the memory's peak, by the best copies
# By one of an H100's multiprocessors in a second, in the fastest large matmuls that we have timed.
_MULTIPLICATIONS = {"f16": 2.84e12, "bf16": 2.84e12, "tf32": 1.31e12, "split": 4.85e11}
_MULTIPLICATIONS |= {"f64": 2.4e11}


@dataclasses.dataclass(frozen=True)
class ExplainedKernel(CompiledKernel):
    shapes: str = ""  # of the arrays that it reads, and of those that it writes
    module: str = ""
    line: str = ""
    is_backward: bool = False
    seconds: float | None = None
    floor_seconds: float | None = None

    @property
    def excess_seconds(self) -> float:
        return (self.seconds or 0) - (self.floor_seconds or 0)


def _explained(program: Program, times: Sequence[float | None]) -> Iterator[ExplainedKernel]:
    executable = program.executable

    def shapes(numbers: Iterable[int]) -> str:
        arrays = map(executable.array, dict.fromkeys(numbers))
        return ", ".join(f"{x.type.lower()}{list(x.shape)}" for x in arrays if x.device)

    launches = (step for step in executable.steps if isinstance(step, Launch))
    for step, seconds in itertools.zip_longest(launches, times):
        kernel = step.kernel
        work = kernel.device, kernel.bytes_moved, kernel.multiplications, kernel.precision
        read = (number for number in step.arrays if number not in step.writes)
        yield ExplainedKernel(
            **vars(kernel),
            **program.sources_of(kernel)[0]._asdict(),
            shapes=f"{shapes(read)} → {shapes(step.writes)}".strip(),
            is_backward=program.is_backward,
            seconds=seconds,
            floor_seconds=seconds and floor_seconds(*work),
        )


@dataclasses.dataclass
class Explanation:
    """What `explain` found. It prints as a table."""

    kernels: list[ExplainedKernel]
    """in order, each with `name`, `operations`, `shapes`, `module`, `line`, `is_backward`,
    `schedule`, `sass`, `ptx`, `seconds` and `floor_seconds`"""
    fallbacks: list[str]
    """the operations that are left to PyTorch, and the graph breaks"""
    seconds: dict[str, float]
    """on a GPU, of the whole call: under ptxgym, eager and Inductor"""

    @property
    def rows(self) -> tuple[list[str], list[list[str]]]:
        """Returns the rows, with the largest gap to the floor first and no empty columns."""
        rows = []
        for number, kernel in sorted(enumerate(self.kernels), key=lambda x: -x[1].excess_seconds):
            rows.append(
                {
                    "Kernel": str(number),
                    "Pass": "backward" if kernel.is_backward else "forward",
                    "Operations": ", ".join(kernel.operations),
                    "Shapes": kernel.shapes,
                    "Module": kernel.module,
                    "Source": kernel.line,
                    "Schedule": kernel.schedule,
                    "Bytes": f"{kernel.bytes_moved:,}",
                    "Time": duration(kernel.seconds) if kernel.seconds else "",
                    "Floor": duration(kernel.floor_seconds) if kernel.floor_seconds else "",
                }
            )
        names = [name for name in (rows[0] if rows else ["Kernel"]) if any(x[name] for x in rows)]
        return names or ["Kernel"], [[row[name] for name in names] for row in rows]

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
    """Returns a roofline bound: the time for the bytes, or on Hopper for the multiplications."""
    card = prepared.card_at(device)
    rate = _MULTIPLICATIONS.get(precision, 0) * card.multiprocessors * (card.arch == 90)
    return max(size / (_REACHED * card.peak_bytes_a_second), multiplications / rate if rate else 0)


def _kernel_times(program: Program, inputs: list[Any]) -> list[float | None]:
    times: list[float | None] = []

    def around(kernel: CompiledKernel, launch: prepared.Launch) -> prepared.Launch:
        def timed(stream: int, *pointers: int) -> None:
            if kernel.device == "cpu":
                times.append(launch(stream, *pointers))
            else:
                times.append(kernel_seconds(kernel.device, launch, pointers))

        return timed

    program.load(around)(inputs)
    return times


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
    """Returns each graph break's reason once. Dynamo repeats it for every enclosing frame."""
    reasons: dict[Any, str] = {}
    for x in breaks:
        line = tuple((frame.filename, frame.lineno) for frame in x.user_stack[-1:])
        reasons.setdefault(line, x.reason.strip().partition("\n")[0])
    return list(reasons.values())


def _split(function: Callable[..., Any], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Splits keywords into the function's own and our options. Unknown ones count as options."""
    takes = inspect.signature(getattr(function, "forward", function)).parameters if keywords else {}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in takes.values())
    ours = {field.name for field in dataclasses.fields(Options)}
    own = {x: y for x, y in keywords.items() if x not in ours and (takes_any or x in takes)}
    options = {name: value for name, value in keywords.items() if name not in own}
    Options.of(options)
    return own, options


def explain(function: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Explanation:
    """Compiles a function, a module or a training step for these inputs, and changes none.

    The keywords are the backend's options, and any others go to the function.
    """
    named, options = _split(function, keywords)
    function, inputs, named = copies((function, inputs, named))
    tensors = tensors_in((function, inputs, named)).values()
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
            compiled(*inputs, **named)
            breaks = _distinct(graph_break_reasons[earlier:])
        kernels, seconds = [], {}
        for program, given in ran:
            kernels += _explained(program, _kernel_times(program, given) if given else ())
        for card in cards:
            ways = {"ptxgym": compiled, "eager": function}
            for name, way in (ways | {"Inductor": compile(entry.in_new_frame(function))}).items():
                with contextlib.suppress(RuntimeError):  # Inductor needs Triton.
                    seconds |= call_times(card, {name: functools.partial(way, *inputs, **named)})
    fallbacks = dict.fromkeys(name for program, _ in ran for name, _ in program.fallbacks)
    fallbacks |= dict.fromkeys(f"a graph break ({x})" for x in breaks)
    return Explanation(kernels, list(fallbacks), seconds)
