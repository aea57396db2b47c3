"""The process that takes one of KernelBench's problems after another through its three steps."""

import functools
import queue
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..envs.tasks.loading import run_file
from ..nn_ptx.backend.problems import IS_RANDOM, Problem, call
from ..nn_ptx.backend.rehearsing import allow_warnings, hollow, rehearsed
from ..nn_ptx.backend.timing import call_times
from ..runtime.children import listen_to_parent
from ..runtime.messages import Message, send
from .suites import row


def _checked(problem: Problem, *ours: Any) -> float:
    if (error := problem.error_of(*ours)) is None:
        raise ValueError(f"not checked: {IS_RANDOM}")
    return error


def _steps(case: str, path: Path, device: torch.device) -> Iterator[dict[str, Any]]:
    """Only the first and the last use the card."""
    module = run_file(path)
    problem = Problem(module, device)
    hollow(problem.model, problem.inputs)
    yield {}
    torch.compiler.reset()
    given = problem.model, *problem.inputs
    ways = {"ours": rehearsed(call, given, "ptxgym"), "eager": call}
    ways |= {"rule": rehearsed(call, given, "ptxgym", agent="rule")}
    ways |= {"Inductor": rehearsed(call, given, "inductor")} if device.type == "cuda" else {}
    yield {}
    problem = Problem(module, device)
    error = _checked(problem, ways["ours"], ways["rule"])
    works = {x: functools.partial(way, problem.model, *problem.inputs) for x, way in ways.items()}
    torch.backends.cudnn.benchmark = True
    times = call_times(device, works)
    torch.backends.cudnn.benchmark = False
    for x in problem.inputs:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            x -= x.mean()  # The benchmark's own inputs are all positive.
    _checked(problem, ways["ours"])
    problem = works = x = None
    torch.cuda.empty_cache()
    seconds, by_rule, peer = times.pop("ours"), times.pop("rule"), min(times, key=times.__getitem__)
    yield row(case, seconds, peer, times[peer], error, rule_seconds=by_rule)


@torch.no_grad()
def _serve(device: torch.device) -> None:
    requests: queue.Queue[Message] = queue.Queue()
    replies, steps = listen_to_parent(requests.put), iter(())
    torch.ones(1, device=device)
    allow_warnings()
    send(replies, {}, ())
    while True:
        request, _ = requests.get()
        steps = _steps(request["case"], Path(request["path"]), device) if request else steps
        try:
            send(replies, next(steps), ())
        except Exception as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            send(replies, {"failure": cause or type(error).__name__}, ())


if __name__ == "__main__":
    _serve(torch.device(sys.argv[1]))
