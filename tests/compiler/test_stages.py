"""Each stage is immutable and prints, and its validator finds the faults that it is there for."""

import dataclasses
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ptxgym.compiler import Chance, Rule, Schedule, Target
from ptxgym.compiler.executable import executable
from ptxgym.compiler.executable.assembly import Usage
from ptxgym.compiler.fusion import regions
from ptxgym.compiler.fusion.epilogues import in_shared, spans
from ptxgym.compiler.graph.builder import GraphBuilder
from ptxgym.compiler.graph.graph import InvalidPlanError
from ptxgym.compiler.graph.indices import ZERO
from ptxgym.compiler.graph.operators.matmul import matmul
from ptxgym.compiler.graph.operators.movement import concatenated
from ptxgym.compiler.graph.operators.reductions import mean
from ptxgym.compiler.graph.types import BF16, F32
from ptxgym.compiler.pipeline import Compiler
from ptxgym.envs.compiling.tasks import SPLITS, graph_of
from support.agents import Using

H100 = Target(90, 132, has_clusters=True)


def planned(graph, agent=None, target=H100):
    return Compiler({"cpu": target}, Usage(in_cuda_graph=True)).plan(graph, agent or Rule())


def chain():
    """Each step needs all of the one before, so that each has a kernel and an array."""
    builder = GraphBuilder()
    x = builder.input(F32, (512, 512))
    for _ in range(4):
        sums = builder.scan("add", x.shape, 1, x.__getitem__)
        x = builder.map(x.shape, sums.permuted((1, 0)).__getitem__)
    return builder.finish([builder.reduce("add", x.shape, [0], x.__getitem__)])


@pytest.mark.parametrize("task", SPLITS["validation"][:38:5])
def test_a_graph_can_be_planned_again_and_stored_and_so_can_its_executable(task):
    graph = graph_of(task, Target(is_gpu=False))
    text, first = str(graph), planned(graph)
    planned(graph, Chance(0))
    assert str(graph) == text and planned(graph).executable == first.executable
    assert planned(pickle.loads(pickle.dumps(graph))).executable == first.executable
    assert executable.from_json(executable.to_json(first.executable)) == first.executable
    for stage in first:
        assert "return" in str(stage)
        with pytest.raises(dataclasses.FrozenInstanceError):
            stage.steps = ()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda a, b: (b, a), "before it is written"),
        (lambda a, b: (a, a, b), "what another has written"),
        (lambda a, b: (a,), "never written"),
        (lambda a, b: (replace(a, body=a.body.to(BF16)), b), "another type"),
        (lambda a, b: (replace(a, space=(4, 4)), b), "does not fit"),
        (lambda a, b: (a, replace(b, body=replace(a.output.view, offset=1)[0, 7])), "past the end"),
        (lambda a, b: (a, replace(b, body=a.output.view[0, chain().steps[0].place])), "stray"),
    ],
)
def test_a_broken_graph_is_refused(monkeypatch, change, fault):
    builder = GraphBuilder()
    first = builder.then(builder.input(F32, (4, 8)), abs)
    graph = builder.finish([builder.then(first, abs)])
    monkeypatch.setattr(type(graph), "pruned", lambda graph: graph)
    with pytest.raises(InvalidPlanError, match=fault):
        planned(graph.with_steps(change(*graph.steps)))


@pytest.mark.parametrize("size", [64, 1024])
def test_an_epilogue_that_writes_half_of_its_result_is_refused(monkeypatch, size):
    def followed_past_the_edge(span, at, reduced, taken):
        longer = span._replace(blocks=2 * span.blocks) if at.terms else span
        axis = spans.followed(longer, at, reduced, taken)
        return axis and axis._replace(span=axis.span._replace(blocks=span.blocks))

    builder = GraphBuilder()
    a, b = (builder.input(BF16, (size, size)) for _ in "ab")
    product = builder.map(a.shape, matmul(builder, a, b, "bf16"))
    graph = builder.finish(
        [builder.map((2 * size, size), concatenated(builder, [product, a], 0, F32))]
    )
    planned(graph, Using("wgmma", parts=1))
    monkeypatch.setattr(in_shared, "followed", followed_past_the_edge)
    with pytest.raises(InvalidPlanError, match="unwritten"):
        planned(graph, Using("wgmma", parts=1))


def test_a_slice_of_a_card_gets_no_larger_clusters_than_it_allows():
    builder = GraphBuilder()
    x = builder.input(F32, (2, 1 << 17))
    graph = builder.finish([mean(builder, x, [1], x.__getitem__)])
    for most in (8, 2):
        steps = planned(graph, target=H100._replace(largest_cluster=most)).schedules.steps
        assert max(step.footprint.cluster for step in steps) in (1, most)


def test_a_small_region_that_writes_one_element_twice_is_refused():
    builder = GraphBuilder()
    fused = planned(builder.finish([builder.then(builder.input(F32, (8,)), abs)])).regions
    (region,) = fused.steps
    (store,) = region.work.stores
    store = store._replace(offset=store.offset * 2 % 8 + (ZERO + store.offset) // 7)
    region = replace(region, work=replace(region.work, stores=(store,)))
    with pytest.raises(InvalidPlanError, match="unwritten"):
        regions.validate(fused.with_steps([region]))


@pytest.mark.parametrize(
    ("schedule", "fault"),
    [
        (Schedule(True, 1, 1, 8, 256), "2048 threads"),
        (Schedule(True, 8, 64, 1, 32), "512 registers in a thread"),
        (Schedule(True, 8, 16, 1, 1024), "131072 registers"),
        (Schedule(True, 1, 1, 1, 32, 16), "16 blocks in a cluster"),
    ],
)
def test_a_schedule_that_does_not_fit_the_card_is_refused(schedule, fault):
    agent = Rule()
    agent.schedule = lambda work, target: schedule
    with pytest.raises(InvalidPlanError, match=fault):
        planned(chain(), agent)


def test_a_tiling_with_too_much_shared_memory_is_refused():
    agent = Rule()
    agent.tiling = lambda costs: Rule().tiling(costs)._replace(unit="mma", stages=64, parts=1)
    builder = GraphBuilder()
    a, b = (builder.input(BF16, (64, 8192)) for _ in "ab")
    product = builder.map((64, 64), matmul(builder, a, b.permuted((1, 0)), "bf16"))
    with pytest.raises(InvalidPlanError, match="bytes of shared memory"):
        planned(builder.finish([product]), agent)


def test_a_broken_executable_is_refused():
    whole = planned(chain()).executable
    inner = [number for number, array in enumerate(whole.arrays) if array.offset is not None]

    def with_array(number, **fields):
        arrays = list(whole.arrays)
        arrays[number] = replace(arrays[number], **fields)
        return replace(whole, arrays=tuple(arrays))

    faults = {
        "read before it is written": replace(whole, steps=whole.steps[::-1]),
        "overwrites array": with_array(inner[1], offset=whole.arrays[inner[0]].offset),
        "still needed": with_array(inner[0], alias=inner[1]),
        "end of the arena": replace(whole, arena_bytes=whole.arena_bytes - 1),
    }
    for fault, broken in faults.items():
        with pytest.raises(InvalidPlanError, match=fault):
            executable.validate(broken)


def test_a_long_chain_in_one_kernel_needs_no_deep_recursion():
    builder = GraphBuilder()
    x = builder.input(F32, (64,))
    for _ in range(1400):
        x = builder.then(x, lambda value: value * 0.5 + 1)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(500)
    try:
        (kernel,) = planned(builder.finish([x])).executable.kernels
    finally:
        sys.setrecursionlimit(limit)
    assert kernel.sass.count("FMUL") == kernel.sass.count("FADD") == 1400


def test_the_manual_shows_each_stage_as_it_prints():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    exec(re.search(r"(?s)```py\n(.*?)```", page)[1], names := {**globals(), "mean": mean})
    shown = re.findall(r"(?s)```text\n(.*?)\n```", page)
    assert shown == [str(stage).replace("\n\n", "\n") for stage in names["plan"]]
