"""The learned agent in the backend, measured proposals, layouts, and a researcher's own policy."""

import gc
import sys

import numpy as np
import pytest
import threadpoolctl
import torch
from torch.nn import functional

from ptxgym.compiler import Policy, Proposer, Rule, Search
from ptxgym.nn_ptx.backend import Options
from ptxgym.nn_ptx.backend.running import timing


def last_allowed(_, mask):
    return np.flatnonzero(mask)[-1]


def test_choosing_takes_one_thread_and_leaves_the_process_as_it_was(agrees, monkeypatch):
    def state():
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return {x["num_threads"] for x in pools}, gc.isenabled()

    seen, tanh = [], np.tanh
    monkeypatch.setattr(np, "tanh", lambda x: seen.append(state()) or tanh(x))
    with threadpoolctl.threadpool_limits(2, "blas"):
        if not (before := state())[0]:
            pytest.skip("this BLAS does not say how many threads it has")
        agrees(lambda a: a.softmax(1), torch.randn(40, 2000), agent=Search())
        assert seen[-1] == ({1}, False) and state() == before == ({2}, True)


def test_ppo_is_the_default_and_the_learned_agents_have_schedules_of_their_own(agrees):
    def schedules(**options):
        torch.compiler.reset()
        shapes = (40, 2000), (3000, 50), (5, 30001)
        return [
            agrees(lambda a: a.softmax(1), torch.randn(x), **options)[0].schedule for x in shapes
        ]

    assert Options().agent == "ppo"
    by_rule = schedules(agent="rule")
    assert schedules() == schedules(agent=Policy()) != by_rule
    assert schedules(agent="search") != by_rule


def test_the_quickest_of_different_proposals_is_kept(agrees, monkeypatch):
    timed, seconds = [], timing.kernel_seconds

    def third_is_quickest(device, launch, pointers):
        timed.append(seconds(device, launch, pointers))
        return 1 + (len(timed) != 3)

    class Third(Policy):
        def pick(self, menu):
            return self.proposals(menu, 4)[2 if menu.kind == "reduce" else 0]

    def function(a):
        return a.square().sum(1)

    x = torch.randn(70, 900)
    monkeypatch.setattr(timing, "kernel_seconds", third_is_quickest)
    (kept,) = agrees(function, x, agent=Policy(), measurements=4)
    assert len(timed) == 4 and min(timed) > 0
    assert kept.schedule == agrees(function, x, agent=Third())[0].schedule


def test_a_large_kernel_is_timed_once_in_each_run_of_its_plan(agrees, monkeypatch):
    """One stray sample does not decide."""
    samples = iter([5, 5, 5, 9, 1, 1, 0, 3, 3])

    def scripted(device, work):
        work()
        seconds = next(samples)
        return lambda: seconds

    class Second(Policy):
        def pick(self, menu):
            return self.proposals(menu, 3)[1]

    x = torch.randn(1100, 1024)
    monkeypatch.setattr(timing, "timed_launch", scripted)
    monkeypatch.setattr(timing, "kernel_seconds", lambda *_: pytest.fail("it ran in a loop"))
    (kept,) = agrees(torch.sin, x, agent=Policy(), measurements=3)
    assert next(samples, None) is None
    assert kept.schedule == agrees(torch.sin, x, agent=Second())[0].schedule


def test_measuring_a_scatter_keeps_its_sums_fit_to_be_indices(place):
    def function(table, places):
        counts = torch.zeros(4, dtype=torch.long, device=place).index_add(0, places, places * 0 + 1)
        return table[counts]

    inputs = torch.randn(301, 4096, device=place), torch.zeros(300, device=place).long()
    tuned = torch.compile(function, backend="ptxgym", mode="max-autotune")
    assert torch.equal(tuned(*inputs), function(*inputs))


@pytest.mark.parametrize(("apart", "kernels"), [(0.2, 2), (0.7, 1)])
def test_a_cut_of_the_agents_own_stays_only_if_it_is_quicker(agrees, monkeypatch, apart, kernels):
    class Apart(Policy):
        def pick(self, menu):
            return super().pick(menu) if menu.kind in ("map", "reduce") else menu.kind == "finish"

    def fixed(device, launch, pointers):
        launch(0, *pointers)
        times.append(apart if len(times) < 2 else 1)
        return times[-1]

    times = []
    monkeypatch.setattr(timing, "kernel_seconds", fixed)
    found = agrees(
        lambda a: a / a.amax(1, True), torch.rand(17, 4096), agent=Apart(), measurements=1
    )
    assert len(found) == kernels and len(times) == 3


def test_measuring_changes_no_input_and_draws_no_number(place):
    def function(a):
        return a.mul_(2) + torch.rand_like(a)

    found = []
    for count in (0, 3):
        torch.manual_seed(0)
        x = torch.ones(100, 100, device=place)
        found += [torch.compile(function, backend="ptxgym", options={"measurements": count})(x)]
        assert (x == 2).all()
    assert torch.equal(*found)


def test_a_researchers_policy_plugs_in(agrees, monkeypatch):
    class Model:
        def predict(self, observation, action_masks, deterministic):
            return np.array(last_allowed(observation, action_masks)), None

    class Two(Proposer):
        def searched(self, menu, count):
            return [menu.size - 1, menu.rule][:count]

    x, module = torch.randn(9, 300), type(sys)("my_policies")
    module.act, module.model = last_allowed, Model()
    monkeypatch.setitem(sys.modules, "my_policies", module)
    agents = "my_policies:act", "my_policies:model", "rule"
    found = [agrees(lambda a: a.amax(1), x, agent=agent)[0].schedule for agent in agents]
    assert found[0] == found[1] != found[2]
    agrees(lambda a: a.amax(1), x, agent=Two, measurements=2)
    with pytest.raises(ValueError, match="chose 99, and the mask allows"):
        agrees(lambda a: a.amax(1), x, agent=lambda *_: 99)


@pytest.mark.parametrize(
    "options",
    [{"measurements": x} for x in (-1, 2.0, True, 10**6)] + [{"measurements": 2, "agent": "rule"}],
    ids=str,
)
def test_bad_measurements_are_named(options):
    with pytest.raises(ValueError, match="measure"):
        Options.of(options)


class Turning(Rule):
    turned = 0

    def turns(self, handover):
        self.turned += 1
        return True


def _residual(x, a, b):
    y = functional.conv2d(x, a, padding=1).relu()
    return functional.conv2d(y, b, padding=1) + y


def _pooled(x, a, b):
    y = functional.conv2d(x, a, stride=2).tanh()
    pooled = functional.max_pool2d(y, 3, 1, 1)
    return functional.conv2d(y, b[..., :1, :1]), pooled, y[:, 1:3].flatten(1).sum(1)


@pytest.mark.parametrize(
    ("function", "layout"), [(_residual, torch.contiguous_format), (_pooled, torch.channels_last)]
)
def test_an_array_between_convolutions_can_take_the_other_layout(agrees, function, layout):
    x = torch.randn(2, 8, 17, 13).contiguous(memory_format=layout)
    agrees(
        function, x, torch.randn(24, 8, 3, 3), torch.randn(24, 24, 3, 3), agent=(agent := Turning())
    )
    assert agent.turned == 1


def test_an_agent_chooses_what_a_training_step_saves(place):
    def function(x, a, b):
        return functional.gelu(x @ a).sin() @ b

    def saved_and_gradients(answer):
        class Saving(Rule):
            def saves(self, activation):
                return answer

        saved, options = [], {"agent": Saving(), "strict": True}
        compiled = torch.compile(function, backend="ptxgym", options=options)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            result = compiled(*inputs)
        return sum(
            x.shape[::-1] == (24, 9) or x.shape == (24, 9) for x in saved
        ), torch.autograd.grad(result.sum(), inputs)

    shapes = (9, 8), (8, 24), (24, 5)
    inputs = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    for answer, count in ((True, 3), (False, 1)):
        saved, gradients = saved_and_gradients(answer)
        assert saved == count
        torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-4)
