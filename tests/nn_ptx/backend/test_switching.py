"""What a user of Inductor expects: its modes, names in a profile, logs, and its caches."""

import io
import logging
import subprocess
import sys
import time

import pytest
import torch
from torch import nn, randn
from torch._dynamo.utils import counters

from ptxgym import nn_ptx
from ptxgym.compiler.graph import functions
from ptxgym.nn_ptx.backend import accuracy, progress
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.nn_ptx.backend.operations import RULES, elementwise


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 6)

    def forward(self, x, shift=0):
        x = self.up(x).cumsum(0)
        x = x.sin().sum(1, keepdim=True) + x + shift
        return x.cumsum(0)


@pytest.mark.parametrize(
    "mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
)
def test_each_of_inductors_modes_compiles_repeated_blocks_once(place, mode):
    model, x = nn.Sequential(Block(), Block()).to(place), randn(5, 6, device=place)
    expected = model(x)
    for block in model:
        block.compile(backend="ptxgym", mode=mode)
    with torch.no_grad(), recording() as ran:
        for _ in range(3):
            torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
    assert len(ran) == 6 and len({id(program) for program, _ in ran}) == 1


def test_a_profile_names_a_kernel_after_its_operations(gpu):
    ours, x = torch.compile(lambda x: x.sin().softmax(0), backend="ptxgym"), randn(99).cuda()
    ours(x)
    with torch.profiler.profile() as profile:
        ours(x).cpu()
    assert "ptxgym_sin_softmax" in {event.name for event in profile.events()}


def test_explain_gives_each_kernel_of_a_training_step_its_pass_shapes_and_source():
    def step(model, x, *, shift):
        model[0](x, shift=shift).square().mean().backward()

    model = nn.Sequential(Block())
    report = nn_ptx.explain(step, model, randn(5, 6), shift=1, agent="rule")
    first, last = report.kernels[0], report.kernels[-1]
    assert first.name.startswith("ptxgym_addmm") and f".entry {first.name}(" in first.ptx
    assert not first.is_backward and last.is_backward and "f32[5, 6]" in first.shapes
    assert "test_switching.py" in first.line and "self.up(x)" in first.line
    assert "0.up" in {kernel.module for kernel in report.kernels if kernel.is_backward}
    assert {"Pass", "Shapes", "Module", "Source"} < set(report.rows[0])
    assert model[0].up.weight.grad is None
    with pytest.raises(ValueError, match="unknown option 'shfit'"):
        nn_ptx.explain(model[0], randn(5, 6), shfit=1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_verify_names_the_first_wrong_kernel_and_its_line(place, monkeypatch, tmp_path, dynamic):
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    monkeypatch.setitem(RULES, "sin", elementwise._rule(functions.cos))
    options = {"verify": True, "agent": "rule"}
    ours = torch.compile(Block().to(place), backend="ptxgym", options=options, dynamic=dynamic)
    with torch.no_grad(), pytest.raises(accuracy.WrongResultError) as caught:
        ours(randn(21, 6, device=place))
    assert "sin" in caught.value.kernel.operations
    assert caught.value.kernel.name in str(caught.value) and "x = x.sin().sum(1" in str(
        caught.value
    )


def test_verify_finds_a_wrong_kernel_whose_result_eager_lacks(place, monkeypatch, tmp_path):
    """The scan's kernel stores sums in float64, and only the next kernel rounds them."""

    def function(x):
        return x.sin().cumsum(0).softmax(1)

    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    monkeypatch.setitem(RULES, "sin", elementwise._rule(functions.cos))
    ours = torch.compile(function, backend="ptxgym", options={"verify": True, "agent": "rule"})
    with pytest.raises(accuracy.WrongResultError) as caught:
        ours(randn(21, 6, device=place))
    assert "sin" in caught.value.kernel.operations


def test_torch_logs_prints_the_plan(caplog):
    torch._logging.set_logs(output_code=True)
    logging.getLogger("torch._inductor.codecache.__output_code").addHandler(caplog.handler)
    try:
        torch.compile(lambda x: x.sin(), backend="ptxgym")(randn(3))
    finally:
        torch._logging.set_logs()
    assert "launch 1 x" in caplog.text and "// ptxgym_sin: test_switching.py" in caplog.text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_compile_shows_a_line_on_a_terminal_and_clears_it(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.001)
    with progress.stage("planning"):
        while is_terminal and not screen.getvalue():
            time.sleep(0.001)
    shown = screen.getvalue()
    assert ("s: planning" in shown and shown.endswith("\r\x1b[K")) if is_terminal else not shown


def test_a_missing_private_name_says_which_versions_work(monkeypatch):
    monkeypatch.delattr(torch._C, "_get_cudnn_enabled")
    with pytest.raises(Exception, match=r"works with PyTorch 2.11 to .*_get_cudnn_enabled"):
        torch.compile(lambda x: x.sin(), backend="ptxgym")(randn(3))


@pytest.mark.long
def test_a_compile_needs_nothing_that_only_the_search_needs():
    """Dynamo itself imports z3 wherever it is installed."""
    program = """
import sys
unneeded = "z3 gymnasium stable_baselines3 sb3_contrib numba matplotlib ptxgym.envs ptxgym.agents"
sys.modules.update(dict.fromkeys(unneeded.split()))
import torch
print(torch.compile(lambda x: (x @ x).sum(), backend="ptxgym")(torch.ones(64, 64)))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True) == "tensor(262144.)\n"
    )


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """PyTorch's cache of traced graphs, empty. The result counts its hits."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "first"))
    counters.clear()
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield lambda: counters["aot_autograd"]["autograd_cache_hit"]


def test_a_cached_trace_trains_at_any_size_and_moves_with_the_artifacts(place, traces, monkeypatch):
    model = Block().to(place)

    def check(rows, **options):
        torch.compiler.reset()
        x = randn(rows, 6, device=place, requires_grad=True)
        ours = torch.compile(
            model, backend="ptxgym", dynamic=True, options={"agent": "rule"} | options
        )(x)
        gradients = [torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (ours, model(x))]
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), gradients[0])
        return traces()

    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        assert [check(7), check(8), check(7, strict=True)] == [0, 1, 1]
        artifacts, _ = torch.compiler.save_cache_artifacts()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{torch._inductor.codecache.cache_dir()}-second")
    torch.compiler.load_cache_artifacts(artifacts)
    assert check(8) == 2


def test_a_cached_trace_still_sees_inputs_that_overlap(place, traces):
    for _ in range(2):
        torch.compiler.reset()
        ours = torch.compile(lambda a, b: a.add_(1) + b, backend="ptxgym")
        whole = torch.zeros(5, device=place)
        assert ours(torch.zeros_like(whole[1:]), whole[:4]).tolist() == [1] * 4
        assert ours(whole[:4], whole[1:]).tolist() == [2, 2, 2, 1]
    assert traces() == 1


def bumped(a, b):
    return a.add_(1).sin() + b


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_aot_compile_saves_and_loads_a_function(place, traces, tmp_path):
    a, b = torch.zeros(2, 4, device=place).unbind()
    a = a.clone()
    compiled = torch.compile(bumped, backend="ptxgym", fullgraph=True).aot_compile(((a, b), {}))
    compiled.save_compiled_function(str(tmp_path / "saved"))
    with (tmp_path / "saved").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    torch.testing.assert_close(loaded(a, b), torch.ones_like(a).sin())
    assert a.eq(1).all()
    with pytest.raises(ValueError, match="overlaps"):
        loaded(a, a[:])
