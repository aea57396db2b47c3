"""The process that compiles one whole network, and then checks and times it."""

import functools
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...nn_ptx.backend import accuracy, compile_graph
from ...nn_ptx.backend.explaining import recording
from ..cases.models import Case, case_of
from ..harness.results import row
from ..harness.workers import Outcome, keep_to, serve

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS, _SETTLING_CALLS = 5, 0.15, 300, 5


def _compiled(function: Callable[..., Any], way: str) -> Callable[..., Any]:
    ours = {"backend": compile_graph, "options": {"strict": True, "graphs": True}}
    chosen: dict[str, Any] = ours if way == "ours" else {"mode": "reduce-overhead"}
    return torch.compile(function, fullgraph=True, dynamic=False, **chosen)


def _seconds(case: Case, forward: Callable[..., Any], count: int) -> float:
    """Of one call, by the host's clock."""
    wait = torch.get_device_module(case.given.device).synchronize
    case.start()
    wait()
    start = time.perf_counter()
    for _ in range(count):
        case.call(forward)
    wait()
    return (time.perf_counter() - start) / count


def _host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10 * (sys.platform != "darwin")


def _kept_bytes(case: Case) -> int:
    """Reserved bytes count, since a graph's arrays are not among the allocated ones."""
    case.model.zero_grad()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def _peak_bytes(case: Case, forward: Callable[..., Any]) -> int:
    """Once its graphs are recorded."""
    _seconds(case, forward, _SETTLING_CALLS)
    _kept_bytes(case)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        case.call(forward)
    return torch.cuda.max_memory_reserved()


def _steps(device: torch.device, name: str, core: int) -> Iterator[Outcome]:
    """The first step keeps to one core, and the second needs the card to itself."""
    is_gpu = device.type == "cuda"
    keep_to(core, core + 1)
    case, ways, found, kept = case_of(name, device), {}, {}, 0
    for way in ("ours", "Inductor")[: 1 + is_gpu]:
        _compiled(lambda x: x + 1, way)(torch.ones(8, device=device))  # Imports are not timed.
        ways[way], before = _compiled(case.forward, way), _host_bytes()
        with recording() as ran:
            found[way] = _seconds(case, ways[way], 1)
        if way == "ours":
            found["launches"] = sum(len(x.kernels) for x, _ in ran)
            found["compile_bytes"] = _host_bytes() - before
            kept = _kept_bytes(case)
    yield found
    keep_to()
    peaks = {}
    if is_gpu:  # Inductor keeps a pool from its first call on, and ours has no graph yet.
        peaks["Inductor"], its_pool = _peak_bytes(case, ways["Inductor"]), _kept_bytes(case) - kept
        peaks["ours"] = _peak_bytes(case, ways["ours"]) - its_pool
    wide = case_of(name, device, torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = wide.results(wide.forward)
    torch.backends.cudnn.benchmark, ways["eager"] = True, case.forward
    ours, eager = (case.results(ways[x]) for x in ("ours", "eager"))
    accuracy.check(ours, eager, exact)
    error, eager_error = (accuracy.relative_error(x[0], exact[0]) for x in (ours, eager))
    first = {way: _seconds(case, x, 1) for way, x in ways.items()}
    counts = {way: max(2, min(int(_ROUND_SECONDS / x), _MOST_CALLS)) for way, x in first.items()}
    rounds = [
        {way: _seconds(case, x, counts[way]) for way, x in ways.items()}
        for _ in range(_ROUNDS if is_gpu else 1)
    ]
    times = {way: statistics.median(x[way] for x in rounds) for way in ways}
    seconds, peer = times.pop("ours"), min(times, key=times.__getitem__)
    more = {"peak_bytes": peaks.get("ours"), "peer_peak_bytes": peaks.get("Inductor")}
    yield row(name, seconds, peer, times[peer], error, eager_error=eager_error, **more)


if __name__ == "__main__":
    if sys.argv[1] != "cpu":
        torch.cuda.set_device(sys.argv[1])
    serve(functools.partial(_steps, torch.device(sys.argv[1])))
