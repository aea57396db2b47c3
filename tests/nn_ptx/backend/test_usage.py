"""The backend as its user meets it: options, warnings, errors, the cache and `explain`."""

import copy
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import randn, tensor
from torch.nn import functional

from ptxgym import nn_ptx
from ptxgym.compiler import Rule
from ptxgym.compiler.graph.expressions import Expr
from ptxgym.files import cache_folder
from ptxgym.nn_ptx.backend import FallbackWarning, accuracy, programs
from ptxgym.nn_ptx.backend.operations import RULES, elementwise
from support.marks import long_except


def compiled(function, **options):
    return torch.compile(function, backend="ptxgym", options=options)


def python(program):
    return subprocess.Popen(
        [sys.executable, "-c", f"import torch\n{program}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("linalg_inv", lambda a: torch.linalg.inv_ex(a + 1)[0] * torch.linalg.inv_ex(a * 2)[0]),
        ("fft", lambda a: torch.view_as_real(torch.fft.rfft(a * 2)) + 1),
    ],
)
def test_an_operation_left_to_pytorch_warns_once_or_is_an_error(place, name, function):
    a, run = randn(4, 4, device=place), compiled(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(run(a), function(a))
    assert [name in str(x.message) for x in caught if x.category is FallbackWarning].count(1) == 1
    with pytest.raises(RuntimeError, match=f"{name}.* cannot run in PTX"):
        compiled(function, strict=True)(a)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"options": {"strikt": True}}, "unknown option 'strikt'"),
        ({"options": {"strict": "no"}}, "True or False"),
        ({"options": {"atol": float("nan")}}, "atol must be"),
        ({"options": {"agent": "os:getcwd"}}, "unknown agent"),
        ({"mode": "fastest"}, "no mode"),
        ({"options": {"triton.cudagraphs": True}}, "with ptxgym, use graphs"),
        ({"options": {"max_autotune": True}}, "with ptxgym, use measurements"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(Exception, match=cause):
        torch.compile(lambda a: a + 1, backend="ptxgym", **settings)(randn(3))


def test_an_agent_makes_the_choices(agrees):
    class Apart(Rule):
        def fuses(self):
            return False

    counts = [len(agrees(lambda a: a.softmax(0), randn(99), agent=x)) for x in ("rule", Apart())]
    assert counts == [1, 3]


def test_verifying_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(RULES, "add", elementwise._rule(Expr.__sub__))
    with pytest.raises(accuracy.WrongResultError, match="5 of 5 elements"):
        compiled(lambda a: a + 1, verify=True, agent=Rule())(randn(5))


@pytest.mark.parametrize("wrong", [1.001, float("nan"), float("inf"), torch.tensor(1.0).half()])
def test_the_check_refuses_a_wrong_result(wrong):
    with pytest.raises(accuracy.WrongResultError):
        accuracy.check(torch.as_tensor(wrong), tensor(1.0), tensor(1.0).double())


def test_the_float64_reference_keeps_what_is_written_to_a_narrow_tensor():
    def function(x):
        made = torch.zeros(2, 3)
        made[1, 1:] = x / 3
        return made, state[1:].copy_(x / 3).sum() + state.mul_(2)

    state, x = torch.ones(3), torch.tensor([1.0, 2.0])
    expected = [[0, 0, 0], [0, 1 / 3, 2 / 3]], [3, 5 / 3, 7 / 3]
    for found, values in zip(accuracy.in_float64(function, [x]), expected, strict=True):
        assert found.flatten().tolist() == pytest.approx(np.ravel(values), abs=1e-15)
    assert state.eq(1).all()


INDEXING = {
    "index": lambda a, i: a[i],
    "embedding": lambda a, i: functional.embedding(i, a),
    "gather": lambda a, i: a.gather(0, i[:, None]),
    "scatter": lambda a, i: a.index_add(0, i, a[:2]),
    "put": lambda a, i: a.index_put((i,), a[0]),
    "assertion": lambda a, i: torch._assert_async((i.abs() < 5).all(), "in range") or a + 1,
    "loss": lambda a, i: functional.cross_entropy(a[:2], i),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_is_an_error(name):
    run = compiled(INDEXING[name], strict=True)
    for index in (5, -6, 1 << 32):
        with pytest.raises(IndexError, match="index out of range"):
            run(randn(5, 5), tensor([0, index]))


def test_a_single_index_is_checked_only_by_the_thread_that_loads_it(agrees):
    agrees(lambda a, i: a.index_add(0, i - 1, a[:1]), randn(5), tensor([2]))
    agrees(lambda a: torch._assert_async(a.sum() > 0, "positive") or a + 1, torch.ones(2))


def test_an_index_out_of_range_stops_a_gpu(gpu):
    program = "a, i = torch.ones(5).cuda(), torch.tensor([5]).cuda()\n"
    program += "print(torch.compile(lambda a, i: a[i], backend='ptxgym')(a, i))"
    process = python(program)
    assert "index out of range" in process.communicate()[0] and process.returncode


def test_it_runs_on_the_current_stream(gpu):
    run, a = compiled(lambda a: a * 2), torch.zeros(1 << 20, device=gpu.location)
    run(a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert run(a.add_(1)).eq(2).all()


def test_more_than_2_to_the_31_elements(gpu):
    def function(a):
        return a + 1, a.argmax(), a.view(3, -1).amax(1), a[-9:].flip(0)

    a = torch.ones(3 << 30, dtype=torch.int8, device=gpu.location)
    a[-5] = 7
    assert all(map(torch.equal, compiled(function, strict=True)(a), function(a)))


def test_dropout_keeps_its_share_and_its_gradient_agrees(place):
    run = compiled(lambda a: functional.dropout(a, 0.25), strict=True)
    a = torch.ones(200, 200, device=place, requires_grad=True)
    torch.manual_seed(1)
    first, second = run(a), run(a)
    torch.manual_seed(1)
    assert torch.equal(first, run(a)) and torch.equal(torch.autograd.grad(first.sum(), a)[0], first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    pairs = (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])
    assert [(x * y).mean().item() for x, y in pairs] == pytest.approx([1] * 3, abs=0.03)


@pytest.mark.parametrize(
    "dtype", long_except([torch.float32, torch.bfloat16, torch.int64], torch.float32), ids=str
)
def test_a_sort_is_stable(agrees, dtype):
    a = (randn(15, 1100) * 9).round().to(dtype)
    a[0, :3] = tensor([torch.nan, -torch.inf, -0.0], dtype=dtype) if dtype.is_floating_point else 0
    agrees(lambda a: (a.sort(stable=True, descending=True), a.topk(2, 0)[0]), a)


@pytest.mark.long
@pytest.mark.parametrize(("length", "k"), [(5003, 1), (20000, 50), (4500, 1000)])
def test_topk_of_long_rows(agrees, length, k):
    a = randn(2, length)
    a[0, -1], a[1, 7], a[1, :5] = 9, torch.nan, -9 - torch.arange(5)
    agrees(lambda a: (a.topk(k), a.topk(k, largest=False), a.round().T.topk(k, 0)[0]), a)


@pytest.mark.parametrize(
    "dtype",
    long_except([torch.float32, torch.float16, torch.bfloat16], torch.float32, torch.bfloat16),
    ids=str,
)
def test_large_products_call_the_hand_written_kernels(agrees, dtype):
    def function(a, b, image, weight):
        return (a @ b.T).relu(), functional.conv2d(image, weight, padding=1).relu()

    shapes = (160, 170), (165, 170), (2, 16, 32, 32), (16, 16, 3, 3)
    assert agrees(function, *(randn(x).to(dtype) for x in shapes))


def test_a_network_trains_as_it_does_in_eager(agrees, place):
    layers = torch.nn.Conv2d(2, 4, 3), torch.nn.GroupNorm(2, 4), torch.nn.GELU()
    layers += torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Linear(36, 5)
    model, x = torch.nn.Sequential(*layers).to(place, torch.float64), randn(3, 2, 8, 8).double()

    def gradients(way):
        return torch.autograd.grad(way(x.to(place)).logsumexp(1).sum(), list(model.parameters()))

    torch.testing.assert_close(gradients(compiled(model, strict=True)), gradients(model))


def test_a_linspace_of_integers_cuts_its_ends_first(agrees):
    agrees(lambda a: a + torch.linspace(4.3, -3, 50, dtype=a.dtype, device=a.device), tensor(0))


def test_lists_of_tensors(agrees):
    def function(a, b):
        torch._foreach_addcdiv_([a, b], [a, b], torch._foreach_pow(2.0, [a, b]), [0.5, 2])
        return torch._foreach_norm(torch._foreach_lerp([a, b], torch._foreach_neg([a, b]), 0.1), 1)

    agrees(function, randn(5), randn(7, 9))


def test_plans_are_cached_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    made, make, a = [], programs.compiled, randn(7)
    monkeypatch.setattr(programs, "compiled", lambda *x, **y: made.append(1) or make(*x, **y))
    for is_damaged, count in [(False, 1), (True, 1), (False, 2)]:
        torch.compiler.reset()
        assert torch.equal(compiled(lambda a: a * 3)(a), a * 3) and len(made) == count
        (path,) = (tmp_path / "plans").iterdir()
        if is_damaged:
            path.write_bytes(path.read_bytes().replace(b"FMUL", b"FADD"))


@pytest.mark.long
def test_processes_share_a_cache_and_import_nothing_of_the_search(tmp_path, monkeypatch):
    shutil.copytree(cache_folder() / "cpu-support", tmp_path / "cpu-support")  # It takes seconds.
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path))
    program = """import sys
total = torch.compile(lambda a: a.sum(), backend="ptxgym")(torch.arange(9))
for_search = "ptxgym.envs", "ptxgym.agents", "stable_baselines3", "numba", "gymnasium"
print(total, [x for x in sys.modules if x.startswith(for_search)])"""
    processes = [python(program) for _ in range(2)]
    assert [x.communicate()[0].splitlines()[-1] for x in processes] == ["tensor(36) []"] * 2
    assert len(list((tmp_path / "plans").iterdir())) == 1


def test_explain_shows_each_kernel_and_leaves_the_inputs_alone(place):
    a = torch.ones(64, 300, device=place)
    found = nn_ptx.explain(lambda a: (a.add_(1).sum(0), torch.linalg.det(a[:2, :2])), a)
    assert a.eq(1).all() and found.fallbacks == ["aten._linalg_det"]
    assert any("sum" in x.operations and "reduce across" in x.schedule for x in found.kernels)
    assert all("OUTPUT" in x.sass and ".entry" in x.ptx for x in found.kernels)
    assert ("Floor" in str(found)) == ("Inductor" in found.seconds) == a.is_cuda


def test_explain_lists_a_graph_break_each_time():
    def function(a):
        return a * 2 if a.sum() > 0 else a

    for _ in range(2):
        (found,) = nn_ptx.explain(function, torch.ones(4)).fallbacks
        assert found.startswith("a graph break")


def test_explain_says_each_time_that_a_recurrent_layer_is_left_to_pytorch():
    model, x = torch.nn.LSTM(8, 8), randn(3, 2, 8)
    torch.compile(model, backend="ptxgym")(x)
    assert ["RNN" in str(nn_ptx.explain(model, x)) for _ in range(2)] == [True, True]


@pytest.mark.parametrize("reach", [lambda x: x, lambda x: x.forward, lambda x: lambda y: x(y)])
def test_explain_leaves_the_model_and_the_generator_alone(place, reach):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout()).to(place)
    x, before = randn(8, 4, device=place), copy.deepcopy(model.state_dict())
    states = [y.get_rng_state() for y in (torch, *[torch.cuda] * x.is_cuda)]
    assert nn_ptx.explain(reach(model), x).kernels
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(map(torch.equal, states, (y.get_rng_state() for y in (torch, torch.cuda))))


def test_explain_puts_the_kernel_furthest_from_its_floor_first():
    found = nn_ptx.explain(lambda a: a.cumsum(0).amax(1), torch.ones(40, 50))
    for n, (seconds, floor) in enumerate([(9e-6, 8e-6), (4e-6, 1e-6)]):
        found.kernels[n] = replace(found.kernels[n], seconds=seconds, floor_seconds=floor)
    assert [x[0] for x in found.rows[1]] == ["1", "0"]


def test_a_tensor_may_start_at_any_byte_of_a_buffer():
    a, b = (torch.frombuffer(bytearray(64), dtype=torch.float32, offset=x, count=9) for x in (2, 7))
    a += 2
    assert compiled(lambda a, b: b.add_(a).sum(), strict=True)(a, b) == b.sum() == 18
