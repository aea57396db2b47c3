"""Attention that is written out, or given as `flex_attention`, runs in attention's kernels."""

import math

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from ptxgym.nn_ptx.backend import accuracy
from ptxgym.nn_ptx.backend.explaining import recording
from support import h100, variants
from support.heads import QUICK_AGENTS

long = pytest.mark.long


def compiled(function, agent="tma", **options):
    settings = {"strict": True, "agent": QUICK_AGENTS[agent], **options}
    dynamic = settings.pop("dynamic", False)
    return torch.compile(
        function, backend="ptxgym", options=settings, fullgraph=True, dynamic=dynamic
    )


def schedules(ran):
    return [kernel.schedule for program, _ in ran for kernel in program.kernels]


def is_fused(schedules):
    return "attention by" in "".join(schedules) and "matmul by" not in "".join(schedules)


@pytest.fixture(autouse=True)
def flex_on_any_device(monkeypatch):
    """PyTorch refuses gradients on the CPU for the sake of its own compiler."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_, **__: None)


@pytest.mark.parametrize("name", ["gemma", "t5", "checkpointed-dropout", "three-keys"])
def test_neither_pass_has_a_matmul_of_its_own(name):
    function, inputs, count = variants.WRITTEN_OUT[name]()
    inputs = [x.requires_grad_(n < count) for n, x in enumerate(inputs)]
    assert is_fused([x.schedule for x in h100.kernels_of(function, inputs, trains=True)])


@long
@pytest.mark.parametrize("agent", QUICK_AGENTS)
@pytest.mark.parametrize("name", variants.WRITTEN_OUT)
def test_written_out_with_its_gradients(place, monkeypatch, name, agent):
    monkeypatch.setattr("ptxgym.compiler.graph.operators.masks._LEAST_PACKED", 0)
    function, inputs, count = variants.WRITTEN_OUT[name]()
    sides = (variants.with_gradients(x, count) for x in (function, compiled(function, agent)))
    with recording() as ran:
        assert not accuracy.check_call(*sides, [x.to(place) for x in inputs]).doubt
    assert is_fused(schedules(ran))


@long
@pytest.mark.parametrize("name", ["gemma", "dropout", "full-bias"])
def test_written_out_at_sizes_that_vary(place, name):
    function, inputs, count = variants.WRITTEN_OUT[name]()
    varying = compiled(function, dynamic=None, verify=True)

    def marked(*given):
        for x in given:
            torch._dynamo.mark_dynamic(x, [2] if x.shape[3] == 24 else [2, 3])
        return varying(*given)

    ours = variants.with_gradients(marked, count)
    for rows, keys in ((70, 90), (67, 81)):
        lengths = zip(inputs, [(rows, 24), (keys, 24), (keys, 24), (rows, keys)], strict=False)
        given = [x[..., :down, :across].contiguous().to(place) for x, (down, across) in lengths]
        with recording() as ran:
            accuracy.check_call(variants.with_gradients(function, count), ours, given)
        assert is_fused(schedules(ran))


@long
@pytest.mark.parametrize("shape", [(2, 2, 70, 90), (3, 2, 70, 90), (3, 11, 33, 33)])
def test_written_out_with_every_size_dynamic(place, shape):
    """Dynamo gives equal sizes one symbol."""
    batch, count, rows, keys = shape
    inputs = [x.to(place) for x in variants.heads(rows, keys, 24, (count, count), batch)]
    ways = variants.soft_cap, compiled(variants.soft_cap, dynamic=True)
    with recording() as ran:
        accuracy.check_call(*(variants.with_gradients(x, 3) for x in ways), inputs)
    assert is_fused(schedules(ran))


@long
@pytest.mark.parametrize("keys", [90, 300])
def test_a_written_out_row_of_no_keys_gives_nan_as_in_eager(place, keys):
    def function(q, k, v, mask):
        return (q @ k.mT).masked_fill(mask, -math.inf).softmax(-1) @ v

    mask = torch.rand(70, keys) < 0.5
    mask[3] = True
    inputs = [x.to(place) for x in (*variants.heads(keys=keys), mask)]
    with recording() as ran:
        assert torch.equal(compiled(function)(*inputs).isnan(), function(*inputs).isnan())
    assert is_fused(schedules(ran))


@long
def test_a_checkpoint_drops_the_same_pairs_in_both_passes(place):
    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, dropout_p=0.5)

    queries, keys, _ = (x.to(place) for x in variants.heads(keys=48, dtype=torch.float32))
    values = torch.eye(48, device=place).repeat(2, 2, 1, 1).requires_grad_()
    shares = compiled(lambda *x: checkpoint(attend, *x, use_reentrant=False))(queries, keys, values)
    (gradient,) = torch.autograd.grad(shares.sum(), values)
    assert 0.45 < (shares == 0).float().mean() < 0.55
    torch.testing.assert_close(gradient[..., 0], shares.sum(2))


def _keeps_probabilities(q, k, v):
    shares = (q @ k.mT / 5).softmax(-1)
    return shares @ v, shares


def _needs_its_own_result(q, k, v):
    scores = (q @ k.mT / 5).sigmoid()
    return scores.mT @ (scores @ v)


def _has_two_values(q, k, v):
    shares = (q @ k.mT / 5).softmax(-1)
    return shares @ v, shares @ k.sin()


NEAR_MISSES = {
    "two-values": _has_two_values,
    "probabilities": _keeps_probabilities,
    "down-the-queries": lambda q, k, v: (q @ k.mT / 5).softmax(-2) @ v,
    "squared": lambda q, k, v: (q @ k.mT / 5).softmax(-1).square() @ v,
    "shifted": lambda q, k, v: ((q @ k.mT / 5).softmax(-1) + 0.01) @ v,
    "flipped": lambda q, k, v: (q @ k.mT / 5).softmax(-1).flip(-2) @ v,
    "own-result": _needs_its_own_result,
}


@long
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_attention_stays_right(place, name):
    def function(*inputs):
        results = NEAR_MISSES[name](*inputs)
        return torch.cat(results, -1) if isinstance(results, tuple) else results

    sides = (variants.with_gradients(x, 3) for x in (function, compiled(function)))
    accuracy.check_call(*sides, [x.to(place) for x in variants.heads(batch=1)])


def _perceptron(x, first, second, *biases):
    return functional.linear(
        functional.gelu(functional.linear(x, first, biases[0])), second, biases[1]
    )


def _gated(x, first, second, *_):
    return (functional.silu(x @ first.T) * (x @ first.flip(0).T)) @ second.T


@pytest.mark.parametrize("function", [_perceptron, pytest.param(_gated, marks=long)])
def test_two_matmuls_with_a_function_between_are_one_kernel(place, function):
    shapes = (150, 24), (72, 24), (40, 72), (72,), (40,)
    inputs = [(torch.randn(shape) / 3).bfloat16().to(place) for shape in shapes]
    with recording() as ran:
        accuracy.check_call(function, compiled(function), inputs)
    assert is_fused(schedules(ran))


@long
@pytest.mark.parametrize("agent", QUICK_AGENTS)
@pytest.mark.parametrize("name", variants.FLEX)
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
def test_flex_attention_with_its_gradients(place, name, agent):
    function, inputs, count = variants.FLEX[name](place)
    inputs = [x.to(place) for x in inputs]
    eager = variants.with_gradients(function, count)
    with recording() as ran:
        ours = variants.with_gradients(compiled(function, agent, verify=True), count)(*inputs)
    accuracy.check(ours, eager(*inputs), eager(*(x.double() for x in inputs)))
    assert is_fused(schedules(ran))


@pytest.mark.parametrize("agent", ["tma", pytest.param("staged", marks=long)])
def test_flex_attention_skips_the_empty_blocks(place, agent):
    function, inputs, _ = variants.FLEX["window"](place)
    queries, keys, values = (x.to(place) for x in inputs)
    ours = compiled(function, agent)
    before = ours(queries, keys, values)
    values[:, :, 64:128] = torch.nan  # The last queries see blocks before these, and after them.
    after = ours(queries, keys, values)
    assert torch.equal(after[:, :, 256:], before[:, :, 256:]) and after[:, :, 128:192].isnan().all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("agent", ["staged", pytest.param("tma", marks=long)])
def test_flex_attention_with_a_ragged_block_before_full_ones(place, agent):
    mask = flex.create_block_mask(flex.noop_mask, None, None, 128, 290, device=place)
    inputs = [x.to(place) for x in variants.heads(128, 290, 16, (1, 1), 1)]
    ours = compiled(flex.flex_attention, agent)(*inputs, block_mask=mask)
    attend = functional.scaled_dot_product_attention
    accuracy.check(ours, attend(*inputs), attend(*(x.double() for x in inputs)))


@long
@pytest.mark.parametrize(("agent", "dynamic"), [("tma", True), ("staged", None)])
@pytest.mark.parametrize("name", variants.FLEX_AT_LENGTHS)
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")
def test_flex_attention_takes_its_lengths_at_run_time(place, name, agent, dynamic):
    ours, programs = None, []
    for sizes in [(2, 200, 260), (3, 210, 290), (4, 255, 257), (3, 193, 319)]:
        function, inputs, count = variants.FLEX_AT_LENGTHS[name](place, *sizes)
        ours = ours or compiled(function, agent, dynamic=dynamic)
        given, rest = [x.to(place) for x in inputs[:count]], inputs[count:]
        with recording() as ran:
            results = variants.with_gradients(ours, count)(*given, *rest)
        eager = variants.with_gradients(function, count)
        accuracy.check(results, eager(*given, *rest), eager(*(x.double() for x in given), *rest))
        assert is_fused(schedules(ran))
        programs.append([id(program) for program, _ in ran])
    assert programs[1] == programs[2] == programs[3]
