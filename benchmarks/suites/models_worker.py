"""The process that compiles one whole network, and then checks and times it."""

import functools
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...nn_ptx.backend import accuracy, compile_graph
from ...nn_ptx.backend.explaining import recording
from ...runtime.timing import HostEvent, Timer
from ..cases.models import Case, case_of, exact_results
from ..harness.results import against_the_best
from ..harness.workers import Outcome, keep_to, own_device, serve

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS, _SETTLING_CALLS = 5, 0.15, 300, 5


def _compiled(function: Callable[..., Any], way: str, is_strict: bool = True) -> Callable[..., Any]:
    ours = {"backend": compile_graph, "options": {"strict": is_strict}}
    chosen: dict[str, Any] = ours if way == "ours" else {"mode": "reduce-overhead"}
    return torch.compile(function, fullgraph=True, dynamic=False, **chosen)


def idle_timer(device: torch.device, **method: Any) -> Timer:
    """By the host's clock, from an idle card to an idle card."""

    def clock() -> HostEvent:
        torch.get_device_module(device).synchronize()
        return HostEvent()

    return Timer(clock, warm_up=0, **method)


def _timer(case: Case, **method: Any) -> Timer:
    return idle_timer(case.given.device, before_turn=case.start, **method)


def call_times(
    case: Case, ways: dict[str, Callable[..., Any]], round_seconds: float = _ROUND_SECONDS
) -> dict[str, float]:
    rounds = _ROUNDS if case.given.device.type == "cuda" else 1
    timer = _timer(
        case, rounds=rounds, calls=2, sample_seconds=round_seconds, most_calls=_MOST_CALLS
    )
    return timer.in_turns({way: functools.partial(case.call, x) for way, x in ways.items()})


def check(ours: list[Tensor], eager: list[Tensor], exact: list[Tensor]) -> None:
    """Element by element, a noisy gradient may leave the check in doubt. As a whole it does not."""
    accuracy.check(ours, eager, exact)
    error, allowed = (float((x[0] - exact[0]).norm() / exact[0].norm()) for x in (ours, eager))
    if not error <= 2 * allowed + torch.finfo(ours[0].dtype).eps / 4:
        message = f"the result's error is {error:.1e} of its norm, and eager's is {allowed:.1e}"
        raise accuracy.WrongResultError(message)


def _host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 * (sys.platform != "darwin")


def _kept_bytes(case: Case) -> int:
    """Reserved bytes count, since the arrays of Inductor's graphs are not allocated ones."""
    case.model.zero_grad()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _peak_bytes(case: Case, forward: Callable[..., Any]) -> int:
    """Once its graphs are recorded."""
    _timer(case, calls=_SETTLING_CALLS).seconds(functools.partial(case.call, forward))
    _kept_bytes(case)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        case.call(forward)
    return torch.cuda.max_memory_reserved()


def _steps(device: torch.device, name: str, core: int, only: str = "") -> Iterator[Outcome]:
    """The first step keeps to one core, and the second needs the card to itself."""
    is_gpu = device.type == "cuda"
    keep_to(core, core + 1)
    case, ways, found, kept = case_of(name, device), {}, {}, 0
    for way in [only] if only else ("ours", "Inductor")[: 1 + is_gpu]:
        _compiled(lambda x: x + 1, way)(torch.ones(8, device=device))  # Imports are not timed.
        ways[way], before = _compiled(case.forward, way, case.is_strict), _host_bytes()
        with recording() as ran:
            found[way] = _timer(case).seconds(functools.partial(case.call, ways[way]))
        if way == "ours":
            found["launches"] = sum(len(x.kernels) for x, _ in ran)
            found["compile_bytes"] = _host_bytes() - before
            case.results(ways[way])  # Without dropout, it is another graph.
            kept = _kept_bytes(case)
    yield found
    keep_to()
    peaks = {}
    if is_gpu:  # Inductor keeps a pool from its first call on.
        peaks["Inductor"], its_pool = _peak_bytes(case, ways["Inductor"]), _kept_bytes(case) - kept
        peaks["ours"] = _peak_bytes(case, ways["ours"]) - its_pool
    exact = exact_results(name, device)
    torch.backends.cudnn.benchmark, ways["eager"] = True, case.forward
    ours, eager = (case.results(ways[x]) for x in ("ours", "eager"))
    check(ours, eager, exact)
    error, eager_error = (accuracy.relative_error(x[0], exact[0]) for x in (ours, eager))
    more = {"peak_bytes": peaks.get("ours"), "peer_peak_bytes": peaks.get("Inductor")}
    yield against_the_best(name, call_times(case, ways), error, eager_error=eager_error, **more)


if __name__ == "__main__":
    serve(functools.partial(_steps, own_device()))
