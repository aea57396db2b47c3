"""The process that takes one of KernelBench's problems after another through its three steps."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...envs.tasks.loading import run_file
from ...nn_ptx.backend import compile_graph
from ...nn_ptx.backend.compile_only import NOT_STRICT, allow_warnings, compile_only, hollow
from ...nn_ptx.backend.problems import Problem, call
from ...nn_ptx.backend.running.timing import call_times
from ..harness.results import against_the_best
from ..harness.workers import Outcome, cause_of, keep_to, serve


def _timing_cores(device: torch.device) -> int:
    """Nobody compiles on these, since a timed call includes the host's part."""
    return int(device.type == "cuda")


def _checked(problem: Problem, *ours: Any) -> float:
    verdicts = [*map(problem.check(), ours)]
    if doubt := max(x.doubt for x in verdicts):
        raise ValueError(f"cannot tell: {doubt}")
    return max(x.error for x in verdicts)


def _ways(problem: Problem, is_strict: bool) -> dict[str, Any]:
    """The strict ones are compiled now. The others run PyTorch's kernels, and so must wait."""
    torch.compiler.reset()

    def compiled(backend: str, **options: Any) -> Any:
        if is_strict:
            return compile_only(call, (problem.model, *problem.inputs), backend, **options)
        chosen = compile_graph if backend == "ptxgym" else backend
        return torch.compile(call, backend=chosen, options=options, dynamic=False)

    ways = {"ours": compiled("ptxgym"), "eager": call, "rule": compiled("ptxgym", agent="rule")}
    return ways | ({"Inductor": compiled("inductor")} if problem.device.type == "cuda" else {})


@torch.no_grad()
def _steps(device: torch.device, case: str, path: str, may_help: bool) -> Iterator[Outcome]:
    """Only the first and the last use the card."""
    module, more = run_file(Path(path)), {}
    problem = Problem(module, device)
    hollow(problem.model, problem.inputs)
    yield {}
    try:
        ways = _ways(problem, is_strict=True)
    except NOT_STRICT as error:
        if not may_help:
            raise
        ways, more = _ways(problem, is_strict=False), {"help": cause_of(error)}
    yield {}
    problem = Problem(module, device)
    error = _checked(problem, ways["ours"], ways["rule"])
    works = {x: functools.partial(way, problem.model, *problem.inputs) for x, way in ways.items()}
    torch.backends.cudnn.benchmark = True
    keep_to(0, _timing_cores(device))
    times = call_times(device, works)
    keep_to(_timing_cores(device))
    torch.backends.cudnn.benchmark = False
    for x in problem.inputs:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            x -= x.mean()  # The benchmark's own inputs are all positive.
    _checked(problem, ways["ours"])
    problem = works = x = None
    torch.cuda.empty_cache()
    by_rule = times.pop("rule")
    yield against_the_best(case, times, error, rule_seconds=by_rule, **more)


if __name__ == "__main__":
    keep_to(_timing_cores(torch.device(sys.argv[1])))
    torch.ones(1, device=sys.argv[1])
    allow_warnings()
    torch.backends.cuda.matmul.allow_tf32 = True  # for both sides, as in convolutions
    serve(functools.partial(_steps, torch.device(sys.argv[1])))
