"""Attention and its gradients, in kernels that never store the scores."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from ptxgym.compiler import Target
from ptxgym.compiler.graph.problems import AttentionProblem
from ptxgym.compiler.scheduling.sweeps import sweeps
from ptxgym.nn_ptx.backend import accuracy
from ptxgym.nn_ptx.backend.explaining import recording
from support import heads


def operands(rows, keys, dtype=torch.bfloat16, heads=(2, 2), depth=16):
    shapes = [(1, heads[0], rows, depth), *[(1, heads[1], keys, depth)] * 2]
    return [torch.randn(x).to(dtype) for x in shapes]


def fused_in(kernels):
    return [x for x in kernels if x.schedule.startswith("attention")]


def test_a_random_case_under_random_choices(place):
    assert fused_in(heads.check(0, place))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 60))
def test_more_random_cases(place, seed):
    assert fused_in(heads.check(seed, place))


@pytest.mark.parametrize("precision", ["split", "f64"])
@pytest.mark.parametrize("depth", [8, 128])
def test_no_agent_can_round_the_scores_otherwise_for_the_gradients(precision, depth):
    forward = AttentionProblem(1, 4, 50, 100, (depth,), (depth,), precision, exponent=1)
    backward = AttentionProblem(1, 4, 50, 100, (depth, depth), (depth, depth), precision)
    for target in (Target(), Target(arch=75), Target(is_gpu=False)):
        assert len({y.unit for x in (forward, backward) for y in sweeps(x, target)}) == 1


def test_neither_direction_stores_the_scores(place):
    def causal(queries, keys, values, _):
        return attend(queries, keys, values, is_causal=True, enable_gqa=True)

    given = [x.to(place) for x in operands(130, 130, heads=(2, 1))]
    ours = torch.compile(causal, backend="ptxgym", options={"strict": True}, fullgraph=True)
    inputs = [*given, torch.randn_like(given[0]), None]
    with recording() as ran:
        accuracy.check_call(*map(heads.with_gradients, (causal, ours)), inputs)
    kernels = [x for program, _ in ran for x in program.kernels]
    assert sum(x.schedule.count("attention by") for x in kernels) == 3
    assert max(size for x in kernels for size in x.sizes) < 130 * 130 * 2


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.long), 150])
def test_layers_share_a_packed_mask_and_skip_what_it_hides(place, monkeypatch, rows):
    def twice(queries, keys, values, mask):
        first = attend(queries, keys, values, mask, enable_gqa=True)
        return attend(first, keys, values, mask, enable_gqa=True)

    monkeypatch.setattr("ptxgym.compiler.graph.operators.attention._LEAST_PACKED", 0)
    given = [x.to(place) for x in operands(150, 250, heads=(4, 2))]
    mask = torch.ones(rows, 250, dtype=torch.bool, device=place).tril(70 - rows // 3).triu(-40)
    mask[:, 120:] = False
    ours = torch.compile(twice, backend="ptxgym", options={"strict": True}, fullgraph=True)
    inputs = [*given, torch.randn_like(given[0]), mask]
    with recording() as ran:
        accuracy.check_call(*map(heads.with_gradients, (twice, ours)), inputs)
    assert sum(x.sass.count("INPUT BOOL") for x in ran[0][0].kernels) == 1
    before = heads.with_gradients(ours)(*inputs)
    given[2][:, :, 128:] = torch.nan
    assert torch.equal(heads.with_gradients(ours)(*inputs)[0], before[0])


def test_one_query_splits_the_keys(agrees):
    kernel, _joining = agrees(lambda *x: attend(*x), *operands(1, 1100), reparse=True)
    assert "parts" in kernel.schedule


def test_a_row_whose_keys_are_all_masked_gives_zeros(place):
    given, mask = [x.to(place) for x in operands(5, 70)], torch.rand(5, 70, device=place) < 0.5
    mask[2] = False
    found = torch.compile(lambda *x: attend(*x), backend="ptxgym")(*given, mask)
    assert found.any(-1).tolist() == [[[True, True, False, True, True]] * 2]


@pytest.mark.parametrize("outer", [(), (3,), (2, 1, 2)])
def test_other_ranks(agrees, outer):
    given = [torch.randn(*outer, 9, 8) for _ in range(3)]
    assert fused_in(agrees(lambda *x: attend(*x), *given, dynamic=len(outer) == 1, verify=True))


def test_a_module_under_autocast(place):
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True).to(place)
    x = torch.randn(2, 20, 32, device=place)

    def call(x):
        return layer(x, x, x, need_weights=False)[0]

    ours = torch.compile(call, backend="ptxgym", options={"strict": True}, fullgraph=True)
    with torch.no_grad():
        exact = call(x)
        with torch.autocast(x.device.type, torch.bfloat16), recording() as ran:
            accuracy.check(ours(x), call(x), exact)
    assert [x.precision for x in fused_in(ran[0][0].kernels)] == ["bf16"]


def test_heads_too_wide_for_shared_memory_take_the_plain_formula(agrees):
    assert not fused_in(agrees(lambda *x: attend(*x), *operands(8, 8, torch.float32, depth=1024)))
