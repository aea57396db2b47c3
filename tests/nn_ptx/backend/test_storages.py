"""Offsets, aliases and overlaps, and tensors that are not what their memory holds."""

import pytest
import torch
from torch import arange, randn

from ptxgym.compiler import Rule, Schedule
from ptxgym.nn_ptx.backend import FallbackWarning, accuracy
from ptxgym.nn_ptx.backend.compile_only import compile_only
from ptxgym.nn_ptx.backend.explaining import recording


class WideVectors(Rule):
    def schedule(self, work, target):
        return Schedule(False, 4, 1, 32)


def strictly(function, **options):
    return torch.compile(function, backend="ptxgym", options={"strict": True, **options})


def changed_then_strided(a):
    a[1] = -1
    return a.as_strided((3,), (1,), 4) + 0


def changed_through_strides(a):
    a.as_strided((2,), (2,), 4).mul_(10)
    return a + 1


STRIDED = {
    "inside": lambda a: a.as_strided((2,), (1,), 5) + 0,
    "outside": lambda a: a.as_strided((2, 3), (9, 1), 0) * 2,
    "of a view": lambda a: a[2:].as_strided((2,), (3,), 5).sin(),
    "without an offset": lambda a: a.as_strided((2, 2), (1, 2)) + 0,
    "after a write": changed_then_strided,
    "written": changed_through_strides,
}


@pytest.mark.parametrize("name", STRIDED)
def test_as_strided_counts_from_the_start_of_the_storage(place, name):
    ours = strictly(STRIDED[name])
    for start in (4, 3):
        whole = arange(16.0, device=place)
        accuracy.check_call(STRIDED[name], ours, [whole[start : start + 7]])


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_an_assignment_to_data_reaches_the_callers_tensor(place, graphs, trains):
    def step(total, x):
        total.data = total + x.detach()
        return total * x

    ours, total = strictly(step, graphs=graphs), torch.zeros(2, device=place)
    old, x = total.data, torch.ones(2, device=place, requires_grad=trains)
    assert [ours(total, x)[0].item() for _ in range(4)] == [1, 2, 3, 4]
    assert total.tolist() == [4, 4] and not old.any()


def test_an_input_may_end_within_a_vector_of_another(place):
    x = randn(64, 128, device=place)
    ours = strictly(lambda x, column: x * column[:, None], agent=WideVectors())
    assert torch.equal(ours(x, x[:, 0]), x * x[:, :1])


def shifted(target, source):
    target.copy_(source * 2)


def read_afterwards(target, source):
    target.add_(1)
    return source * 2


def both_changed(first, second):
    first.mul_(2)
    second.add_(first)


def _pairs(whole):
    yield whole[:8], whole[16:24]
    yield whole[1:9], whole[:8]
    yield whole[:8], whole[3:11]
    yield whole[8:16], whole[:8]


@pytest.mark.parametrize("function", [shifted, read_afterwards])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 0)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_may_overlap_otherwise_than_when_they_were_traced(place, function, order, dynamic):
    ours = torch.compile(function, backend="ptxgym", options={"strict": True}, dynamic=dynamic)
    pairs = list(_pairs(randn(24, 40, device=place)))
    for number in order:
        accuracy.check_call(function, ours, pairs[number])


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
def test_an_overlap_beside_a_changing_float(place):
    def function(target, source, factor):
        target.mul_(factor)
        return source + 1

    ours, whole = torch.compile(function, backend="ptxgym"), randn(24, 4, device=place)
    apart, overlapping, *_ = _pairs(whole)
    for factor, pair in [(2.0, apart), (3.0, apart), (0.5, overlapping), (1.5, overlapping)]:
        accuracy.check_call(function, ours, [*pair, factor])


def test_an_overlap_of_two_types_is_left_to_pytorch_with_a_warning(place):
    ours = torch.compile(read_afterwards, backend="ptxgym")
    x = randn(8, device=place)
    ours(x.clone(), x.clone().view(torch.int32))
    with pytest.warns(FallbackWarning, match="overlaps"):
        accuracy.check_call(read_afterwards, ours, [x, x.view(torch.int32)])


@pytest.mark.parametrize("graphs", [False, True])
def test_results_that_are_views_of_each_other_share_memory(place, graphs):
    def function(x):
        y = x * 2
        bits = y.view(torch.int32)
        return y[1:], bits, y.T[1].unsqueeze(1).view(torch.uint8), bits + 1, x.view(torch.int32)

    ours = strictly(function, graphs=graphs)
    for _ in range(3):
        x = torch.ones(3, 2, device=place)
        tail, bits, column, other, given = ours(x)
        tail.zero_(), x.zero_()
        assert bits[0].all() and not (bits[1:].any() or column[1:].any() or given.any())
        assert other.all()


GRADIENTS = {
    "negated": lambda y: (torch.complex(y.new_ones(()), y.sum()).conj() * (2 + 3j)).real,
    "negated rows": lambda y: (torch.complex(y.detach(), y).conj() * (2 + 3j)).real.sum(),
    "zero": lambda y: y.sgn().sum(),
    "broadcast": lambda y: y.sum(),
}


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_gradient_may_arrive_in_any_form(place, shape, graphs):
    x = randn(shape, device=place, requires_grad=True)
    ours = strictly(lambda x: x.sin() * 2, graphs=graphs)
    for loss in [*GRADIENTS.values()] * 2:
        found, expected = (torch.autograd.grad(loss(y), x) for y in (ours(x), x.sin() * 2))
        torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore::ptxgym.nn_ptx.backend.FallbackWarning")
@pytest.mark.parametrize("special", [torch._neg_view, lambda x: torch._efficientzerotensor(5)])
def test_an_input_may_be_negated_or_zero_only_in_name(special):
    x, ours = randn(5), torch.compile(lambda a, b: a.cos() + a * b, backend="ptxgym")
    for a in (x, special(x)):
        torch.testing.assert_close(ours(a, x), a.cos() + a * x)


def test_a_model_that_changes_its_buffers_compiles_without_its_memory(cpu):
    model, x = torch.nn.BatchNorm1d(4), torch.ones(3, 4)
    for tensor in (x, model.weight, model.running_mean, model.running_var):
        tensor.untyped_storage().resize_(0)
    with torch.no_grad(), recording() as ran:
        compile_only(lambda model, x: model(x), (model, x), "ptxgym")
    assert [program.fallbacks for program, _ in ran] == [()]


def test_an_idle_dropout_returns_its_input_itself(agrees):
    def function(x, layer=torch.nn.Dropout().eval()):  # noqa: B008
        y = x * 2
        return layer(y).relu_(), torch.dropout(x, 0.0, True).neg_(), y + x

    agrees(function, torch.randn(5, 3))
