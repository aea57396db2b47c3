"""`mode="reduce-overhead"`. On the CPU device a stand-in takes the CUDA graph's place."""

import copy
import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ptxgym.compiler import Target
from ptxgym.compiler.executable import loading, runner
from ptxgym.compiler.executable.loading import loaded
from ptxgym.compiler.executable.replaying import Replayer
from ptxgym.nn_ptx.backend import programs
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.nn_ptx.tensors import without_collection
from ptxgym.runtime import toolchain
from support.agents import Unfused
from support.h100 import program_of


class StandIn:
    """Like a graph, it keeps to its arguments until it is told of others."""

    def __init__(self, kernels, arguments):
        self.launches, self.arguments = loaded(kernels), arguments

    def update(self, node, arguments):
        self.arguments[node] = arguments

    def launch(self, stream):
        for launch, arguments in zip(self.launches, self.arguments, strict=True):
            launch(stream, *arguments)


@pytest.fixture(autouse=True)
def graphs(place, monkeypatch):
    made, make = [], StandIn if place == "cpu" else programs.graph_of
    monkeypatch.setattr(programs, "graph_of", lambda *x: made.append(make(*x)) or made[-1])
    monkeypatch.setattr(programs.Program, "can_be_replayed", True)
    monkeypatch.setattr(runner, "_LEAST_REPLAYED", 1)
    return made


def replayed(function):
    return torch.compile(function, backend="ptxgym", mode="reduce-overhead", fullgraph=True)


@torch.no_grad()
def test_earlier_results_stay_and_weights_may_change(place, graphs):
    layer = torch.nn.Linear(128, 64).to(place)
    ours, inputs = replayed(layer), [torch.randn(40, 128, device=place) for _ in range(6)]
    found, expected = [], []
    for number, x in enumerate(inputs):
        layer.bias += 1
        if number == 4:
            layer.weight.data = old = layer.weight * 2
        found.append(ours(x))
        expected.append(layer(x))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert 0 < len(graphs) <= 4 and old.data_ptr() == layer.weight.data_ptr()


def test_inputs_are_changed_once_whether_they_stay_or_move(place):
    def function(staying, moving):
        total = staying.add_(1) + moving.mul_(2)
        return total, total.T[1:], moving[1], staying[:0] * 2

    ours, staying = replayed(function), torch.zeros(3, 4, device=place)
    wholes = [torch.full((3, 8), x, device=place) for x in (1.0, 2.0, 3.0, 4.0)]
    results = [ours(staying, x[:, ::2]) for x in wholes]
    assert staying.eq(4).all()
    for number, (whole, (total, view, row, _)) in enumerate(zip(wholes, results, strict=True), 1):
        assert whole[0].tolist() == [2 * number, number] * 4 and total.eq(3 * number).all()
        assert view.data_ptr() == total[:, 1:].data_ptr() and row.data_ptr() == whole[1].data_ptr()


def test_training_follows_eager_with_two_passes_before_one_backward(place):
    layers = torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    model = torch.nn.Sequential(*layers).to(place)
    other, batches = copy.deepcopy(model), torch.randn(4, 2, 4, 8, device=place)
    for own, way in ((model, model), (other, replayed(other))):
        optimiser = torch.optim.SGD(own.parameters(), 0.1)
        for first, second in batches:
            (way(first) * way(second)).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_only_the_nodes_whose_arguments_have_changed_are_updated():
    class Counting(StandIn):
        def __init__(self, arguments):
            self.launches, self.arguments = launches, arguments
            built.append(self)

        def update(self, node, arguments):
            updated.append(node)
            super().update(node, arguments)

    seen, built, updated = [], [], []
    launches = [lambda _, *arguments: seen.append(arguments)] * 4
    arguments = [[(0, 0), (1, 0)], [(1, 0), (1, 8)], [(1, 8), (1, 0)], [(1, 0), (2, 0)]]
    replay = Replayer(launches, arguments, Counting)
    in_turn = [(3, 100, 2), (3, 100, 4)]
    for first, arena, last in [(1, 100, 2), (1, 100, 2), *in_turn * 3, (3, 200, 4)]:
        replay(0, (first, arena, last))
        inner = arena, arena + 8
        assert seen[-4:] == [(first, arena), inner, inner[::-1], (arena, last)]
    assert len(built) == 2 and updated[:2] == [0, 3] and len(updated) == 6
    for arena in range(1000):
        replay(0, (0, arena // 4 * 2 + arena % 2, 0))
    assert len(built) == 4


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
def test_graphs_run_on_both_sides_of_an_operator_of_pytorchs_at_any_size(place, graphs):
    def function(x):
        return torch.linalg.det(x.cumsum(0).sin()).cumsum(0)

    ours = torch.compile(function, backend="ptxgym", mode="reduce-overhead", dynamic=True)
    for size in (9, 12, 10, 9):
        x = torch.randn(size, 2, 2, device=place)
        torch.testing.assert_close(ours(x), function(x), atol=1e-4, rtol=1e-4)
    assert len(graphs) >= 2


def test_a_callers_own_graph_can_capture_a_call(gpu):
    ours, x = replayed(lambda x: x.cumsum(0).sin().cumsum(1)), torch.ones(9, 9).cuda()
    expected = [ours(x * 2) for _ in range(3)][-1]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ours(x)
    x *= 2
    graph.replay()
    assert torch.equal(result, expected)


def test_all_sizes_share_one_arena(gpu):
    ours = torch.compile(
        lambda x: x.cumsum(0).sin().cumsum(1).sum(),
        backend="ptxgym",
        mode="reduce-overhead",
        dynamic=True,
    )
    ours(torch.ones(500, 1000, device="cuda"))
    before = torch.cuda.memory_allocated()
    for rows in [*range(500, 200, -30)] * 3:
        ours(torch.ones(rows, 1000, device="cuda"))
    assert torch.cuda.memory_allocated() == before


def test_nothing_is_overwritten_that_hooks_may_keep(place, monkeypatch):
    def function(x, weight):
        return (x @ weight).sin().sum()

    def pack(x):
        kept.append((x, x.clone()))
        return x

    monkeypatch.setattr("ptxgym.compiler.executable.memory._LEAST_DONATED_BYTES", 0)
    weight, kept = torch.randn(16, 48, device=place, requires_grad=True), []
    ours, x = replayed(function), torch.empty(40, 16, device=place)
    for _ in range(3):
        ours(x.normal_(), weight).backward()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = ours(x, weight)
    loss.backward()
    ours(torch.randn_like(x), weight).backward()
    assert kept and all(torch.equal(*pair) for pair in kept)


def test_a_pause_of_the_collector_lasts_until_the_last_thread_leaves():
    first, second = without_collection(), without_collection()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()


@torch.no_grad()
def test_a_chain_of_short_kernels_overlaps_on_hopper_and_stays_in_order(place):
    def function(x, weights):
        for weight in weights:
            x = torch.softmax(x @ weight, 1) * 40 - x
        return x

    weights = [torch.randn(256, 256, device=place) / 16 for _ in range(6)]
    ours, target = replayed(function), programs.target_of(place)
    with recording() as ran:
        for x in torch.randn(30 if target.is_gpu else 3, 1, 256, device=place):
            torch.testing.assert_close(ours(x, weights), function(x, weights), atol=0.02, rtol=0.01)
    overlaps = {(x.overlaps, "griddepcontrol" in x.ptx) for x in ran[0][0].kernels}
    assert overlaps == {(target.is_gpu and target.arch >= 90,) * 2}


def test_a_kernel_that_starts_early_is_the_one_that_its_text_says(agrees, place, monkeypatch):
    if place == "cpu":
        monkeypatch.setattr(programs, "target_of", lambda _: Target(90, 132, True))
    (kernel,) = agrees(lambda x: x.softmax(1), torch.randn(8, 300), reparse=True)
    assert kernel.overlaps == (programs.target_of(place).arch >= 90)


@pytest.mark.skipif(not toolchain.find_tool("ptxas"), reason="needs ptxas")
def test_a_waiting_kernel_fetches_its_weights_but_no_table_that_it_picks_from(monkeypatch):
    def function(table, at, weight):
        return [table[at] @ weight.T]

    monkeypatch.setattr(programs, "target_of", lambda _: Target(90, 132, True))
    given = torch.empty(5000, 100), torch.tensor([3]), torch.empty(301, 100)
    program = program_of(function, given, "rule")
    (kernel,) = program.kernels
    before, after = kernel.ptx.split("griddepcontrol.wait")
    assert re.findall(r"mad.lo.s32 %left, %piece, -\d+, (\d+)", before) == [str(301 * 400)]
    assert not re.search(r"\b(ld|st).global", before) and "ld.global.nc" not in after
    assert toolchain.assemble(kernel.ptx, 90)


def test_a_chain_of_arrays_takes_only_the_memory_of_its_widest_step():
    def function(x):
        wide = torch.cat([x] * 4).sin().cos()
        return [torch.cat([wide[::4] * 2] * 3).sum()]

    x = torch.empty(1024, 1024)
    executable = program_of(function, [x], Unfused(0)).executable
    assert len(executable.kernels) >= 5 and executable.arena_bytes == 5 * x.nbytes
    assert sum(array.offset is None for array in executable.arrays) == 2  # the input and the result


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
def test_an_array_that_pytorch_has_made_a_view_of_is_not_overwritten(agrees, monkeypatch):
    def function(x):
        pairs = torch.view_as_complex(y := x.cumsum(0))
        return y.sin().flip(0).cumsum(0), pairs * 2

    monkeypatch.setattr("ptxgym.compiler.executable.memory._LEAST_DONATED_BYTES", 0)
    agrees(function, torch.randn(50, 2), agent=Unfused(0), strict=False)


def test_each_replay_draws_new_random_numbers(place):
    ours, x = replayed(lambda x: x + torch.rand_like(x)), torch.zeros(8, device=place)
    assert len({tuple(ours(x).tolist()) for _ in range(4)}) == 4


def test_threads_and_streams_keep_their_own_results(place):
    ours = replayed(lambda x: (x * 2).cumsum(0))
    inputs = [torch.full((64,), float(n), device=place) for n in range(24)]
    streams = [None] if place == "cpu" else [None, torch.cuda.Stream(place)]

    def last(number):
        stream = streams[number % len(streams)]
        with torch.cuda.stream(stream):
            return ours(inputs[number])[-1].item()

    first = list(map(last, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert [*first, *pool.map(last, range(4, 24))] == [128 * n for n in range(24)]


def test_a_forgotten_graph_lets_go_of_its_kernels(place, monkeypatch):
    load, alive = loading.load, weakref.WeakSet()

    def watched(kernel):
        alive.add(launch := load(kernel))
        return launch

    monkeypatch.setattr(loading, "load", watched)
    x = torch.randn(5, 7, device=place)
    torch.compile(lambda x: x.exp().sum(1), backend="ptxgym")(x)
    assert alive
    torch.compiler.reset()
    gc.collect()
    assert not alive


def test_the_callers_own_graph_outlives_the_compiled_function(gpu):
    x, graph = torch.randn(5, 7, device=gpu.location), torch.cuda.CUDAGraph()
    compiled = torch.compile(lambda x: x.cos() * 3, backend="ptxgym")
    compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    del compiled
    torch.compiler.reset()
    gc.collect()
    torch.compile(lambda x: x.sin() + 2, backend="ptxgym")(x)  # It unloads what is unused.
    graph.replay()
    torch.testing.assert_close(y, x.cos() * 3)
