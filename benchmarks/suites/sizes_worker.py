"""The process that runs one side of a case whose sizes change, or one kernel at an odd size."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compiler.graph.indices import with_index
from ...nn_ptx.backend import accuracy, compile_graph
from ..cases import fusion
from ..cases.sizes import Calls, Setting, calls_of
from ..harness.racing import open_beside_torch, race
from ..harness.results import row
from ..harness.workers import Outcome, keep_to, own_device, serve
from .models_worker import idle_timer

_OURS: dict[str, Any] = {"backend": compile_graph, "options": {"strict": True}}
_SIDES = {"ours": functools.partial(torch.compile, **_OURS), "Inductor": torch.compile}
_CHECKED_CALLS = 12
_FILL = 0.85  # of its bucket, which is about the average
_VARYING = {"rope": 4096, "attention": 4096, "int4-gemv": 28672, "gemv": 14336}  # if not the first


def _seconds(device: torch.device, calls: Calls) -> float:
    return idle_timer(device).seconds(lambda: [call() is None for call in calls])


def _error(name: str, device: torch.device, calls: Calls) -> float:
    def results(own: Calls) -> list[torch.Tensor]:
        return [call() for call in own[:_CHECKED_CALLS]]

    eager, exact = (results(calls_of(name, Setting(device, lambda x: x, y))) for y in (False, True))
    accuracy.check(ours := results(calls), eager, exact)
    return max(map(accuracy.relative_error, ours, exact))


@torch.no_grad()
def _program_steps(device: torch.device, name: str, side: str) -> Iterator[Outcome]:
    """The first pass, and then one more pass for each step."""
    compile: Callable[..., Any] = _SIDES.get(side, lambda x: x)
    compile(lambda x: x + 1)(torch.ones(8, device=device))  # Imports are not timed.
    calls = calls_of(name, Setting(device, compile))
    first = _seconds(device, calls)
    _seconds(device, calls)  # It still compiles the first call's size, which was static before.
    yield {"first": first, "error": _error(name, device, calls) if side == "ours" else None}
    while True:
        yield {"seconds": _seconds(device, calls) / len(calls)}


def _at_an_odd_size(
    case: fusion.Case, whole: int, device: torch.device
) -> tuple[list[torch.Tensor], int]:
    """In each input, the first axis of the `whole` size is shorter. Also returns its new size."""
    odd = int(_FILL * whole) | 1
    shapes = [with_index(x, x.index(whole), odd) if whole in x else x for x in case.shapes]
    inputs = case._replace(shapes=shapes).inputs(str(device))
    given = zip(inputs, shapes, strict=False)
    return inputs, next(x.shape[shape.index(odd)] for x, shape in given if odd in shape)


@torch.no_grad()
def _kernel_steps(device: torch.device, name: str) -> Iterator[Outcome]:
    """With one axis as a run-time size, against the same compiler's kernels for that very size."""
    case = fusion.CASES[name]
    inputs, size = _at_an_odd_size(case, _VARYING.get(name, case.shapes[0][0]), device)
    specialised = torch.compile(lambda *x: case.function(*x), dynamic=False, **_OURS)
    specialised(*inputs)
    for x in (x for x in inputs if size in x.shape):
        torch._dynamo.maybe_mark_dynamic(x, x.shape.index(size))
    ways = {"ours": torch.compile(case.function, **_OURS), "specialised": specialised}
    works = {side: functools.partial(way, *inputs) for side, way in ways.items()}
    works["ours"]()
    yield {}
    ours, exact = works["ours"](), accuracy.in_float64(case.function, inputs)
    accuracy.check(ours, case.function(*inputs), exact)
    error = accuracy.relative_error(*(x[0] if isinstance(x, tuple) else x for x in (ours, exact)))
    del ours, exact
    torch.cuda.empty_cache()
    ours, theirs = race(open_beside_torch(str(device)), {}, works).values()
    yield row(f"{name}/specialised", ours, "specialised", theirs, error)


def _steps(device: torch.device, name: str, side: str, core: int) -> Iterator[Outcome]:
    keep_to(core, core + 1)
    if side == "specialised":
        return _kernel_steps(device, name.partition("/")[0])
    return _program_steps(device, name, side)


if __name__ == "__main__":
    serve(functools.partial(_steps, own_device()))
