"""Loads, checks and times a whole model's plan, on made-up inputs.

A deep network enlarges rounding errors. So a plan is right if it is about as near to the rule's
results as the rule's own plan is, on inputs that were rounded differently.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....compiler import Rule
from ....compiler.executable.assembly import Usage
from ....compiler.graph.buffers import Buffer
from ....compiler.graph.graph import Graph
from ....compiler.graph.nodes import Attention, Matmul
from ....compiler.pipeline import Compiler, Plan
from ....nn_ptx.backend.operations import DTYPES
from ....nn_ptx.backend.problems import torch_device
from ....nn_ptx.backend.programs import Program, target_of
from ....nn_ptx.backend.running.timing import call_times
from ..trials import WrongPlanError
from .library import ModelTask

_ALLOWED = 4  # times the effect of rounding the inputs


def _made_up(buffer: Buffer, generator: torch.Generator) -> Tensor:
    """Scales and statistics are positive, weights keep a signal's size, and indices are 0."""
    shape, dtype = buffer.shape, DTYPES[buffer.type]
    values = torch.zeros(buffer.storage_size, device=buffer.device)
    if dtype is torch.bool:
        values.bernoulli_(0.9, generator=generator)
    elif buffer.type.is_float and (shape[-1:] in ((), (1,)) or sum(x > 1 for x in shape) < 2):
        values.uniform_(0.5, 1.5, generator=generator)
    elif buffer.type.is_float:
        values.normal_(0, max(math.prod(shape[1:]), 1) ** -0.5, generator=generator)
    return values.to(dtype)


def _precision(graph: Graph) -> float:
    """The relative size of the graph's coarsest rounding."""
    types = {DTYPES[buffer.type] for buffer in graph.buffers if buffer.type.is_float}
    problems = (node.problem for node in graph.steps if isinstance(node, Matmul | Attention))
    types |= {torch.float16 for problem in problems if problem.precision == "tf32"}
    return max((torch.finfo(dtype).eps for dtype in types), default=0)


def _largest(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0


class _Pass:
    def __init__(self, graph: Graph, device: torch.device, baseline: Rule) -> None:
        self._graph, self._device = graph, device
        targets = {name: target_of(name) for name in graph.devices}
        self._compiler = Compiler(targets, Usage(in_cuda_graph=True))
        generators = {name: torch.Generator(name).manual_seed(0) for name in graph.devices}
        given = sorted((x for x in graph.buffers if x.position is not None), key=lambda x: x.id)
        self._memories = {x: _made_up(x, generators[x.device]) for x in given}
        self.by_rule = self.loaded(self.plan(baseline))
        self._expected, self._precision = self._results(self.by_rule), _precision(graph)
        nearby = self._results(self.by_rule, self._precision)
        self._noise = [_largest(a - b) for a, b in zip(nearby, self._expected, strict=True)]

    def plan(self, agent: Rule) -> Plan:
        return self._compiler.plan(self._graph, agent)

    @staticmethod
    def loaded(plan: Plan) -> Callable[[list[Any]], Any]:
        return Program(plan.executable).load(replays=True)

    def inputs(self, noise: float = 0) -> list[Any]:
        """Fresh copies, since a pass may write to its inputs."""
        inputs: list[Any] = [None] * self._graph.num_inputs
        for buffer, memory in self._memories.items():
            memory = memory.clone()
            if noise and buffer.type.is_float:
                memory *= 1 + noise * torch.randn_like(memory).sign()
            inputs[buffer.position or 0] = memory.as_strided(buffer.shape, buffer.strides)
        return inputs

    def _results(self, run: Callable[[list[Any]], Any], noise: float = 0) -> list[Tensor]:
        """With the inputs that it has changed."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(0)
            inputs = self.inputs(noise)
            torch.manual_seed(1)
            written = {x.memory.position or 0 for x in self._graph.producers if x.is_in_an_input}
            results = [*tree_leaves(run(list(inputs))), *(inputs[n] for n in sorted(written))]
        return [x.float().nan_to_num(0.5, 0.5, 0.5) for x in results if isinstance(x, Tensor)]

    def check(self, run: Callable[[list[Any]], Any]) -> None:
        results = zip(self._results(run), self._expected, self._noise, strict=True)
        for number, (found, expected, noise) in enumerate(results):
            allowed = _ALLOWED * (noise + self._precision * _largest(expected))
            if (error := _largest(found - expected)) > allowed:
                fault = f"result {number} is off by {error:.2g}, and {allowed:.2g} is allowed"
                raise WrongPlanError(fault)


class ModelTrials:
    """The `baseline` makes the plan that the others are compared with."""

    def __init__(self, task: ModelTask, device: str, baseline: Rule) -> None:
        self.task, self._device = task, torch_device(device)
        graphs = task.graphs(str(self._device))
        self._passes = [_Pass(graph, self._device, baseline) for graph in graphs]

    def measure(self, agent: Rule) -> tuple[list[Plan], float, float]:
        """Returns each pass's plan, their seconds and the baseline's, or a `WrongPlanError`."""
        plans, own, rule = [], 0.0, 0.0
        for each in self._passes:
            plans.append(each.plan(agent))
            each.check(run := each.loaded(plans[-1]))
            inputs = each.inputs()
            ways = {"own": run, "rule": each.by_rule}
            works = {name: functools.partial(_call, way, inputs) for name, way in ways.items()}
            times = call_times(self._device, works)
            own, rule = own + times["own"], rule + times["rule"]
        return plans, own, rule


def _call(run: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
    run(list(inputs))
