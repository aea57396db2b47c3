"""Attention and its gradients, in kernels that never store the scores."""

import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

from ptxgym.compiler import Target
from ptxgym.compiler.graph.problems import AttentionProblem
from ptxgym.compiler.scheduling.sweeps import sweeps
from ptxgym.nn_ptx.backend import accuracy, programs
from ptxgym.nn_ptx.backend.explaining import recording
from support import h100, heads, variants


def operands(rows, keys, dtype=torch.bfloat16, heads=(2, 2), depth=16):
    shapes = [(1, heads[0], rows, depth), *[(1, heads[1], keys, depth)] * 2]
    return [torch.randn(x).to(dtype) for x in shapes]


def fused_in(kernels):
    return [x for x in kernels if x.schedule.startswith("attention")]


@pytest.mark.long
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
@pytest.mark.long
def test_layers_share_a_packed_mask_and_skip_what_it_hides(place, monkeypatch, rows):
    def twice(queries, keys, values, mask):
        first = attend(queries, keys, values, mask, enable_gqa=True)
        return attend(first, keys, values, mask, enable_gqa=True)

    monkeypatch.setattr("ptxgym.compiler.graph.operators.masks._LEAST_PACKED", 0)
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


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_plain_formula_ignores_the_tf32_flags_too(agrees, monkeypatch, dynamic):
    def attended(*given):
        return attend(*given, is_causal=True, enable_gqa=True)

    monkeypatch.setattr("ptxgym.nn_ptx.backend.operations.matmuls._precision", lambda *_: "tf32")
    given = [torch.randn(2, heads, 40, 1024) for heads in (6, 3, 3)]
    assert {x.precision for x in agrees(attended, *given, dynamic=dynamic)} == {"", "split"}


@pytest.mark.long
def test_the_plain_formulas_gradients_ignore_the_tf32_flags(monkeypatch):
    monkeypatch.setattr("ptxgym.nn_ptx.backend.operations.matmuls._precision", lambda *_: "tf32")
    given = [x.requires_grad_() for x in operands(40, 40, torch.float32, depth=1024)]
    kernels = h100.kernels_of(lambda *x: attend(*x, dropout_p=0.1), given, trains=True)
    assert {x.precision for x in kernels} == {"", "split"}
    given = [x.detach().requires_grad_() for x in given]
    ours = torch.compile(lambda *x: attend(*x), backend="ptxgym", options={"strict": True})
    found, wanted = (torch.autograd.grad(f(*given).square().sum(), given) for f in (ours, attend))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def compiled(function, agent, dynamic=False, **options):
    options = {"strict": True, "agent": heads.QUICK_AGENTS[agent], **options}
    return torch.compile(function, backend="ptxgym", options=options, dynamic=dynamic)


def either_loop(is_short=False):
    tma = "tma" if is_short else pytest.param("tma", marks=pytest.mark.long)
    return pytest.mark.parametrize("agent", [tma, pytest.param("staged", marks=pytest.mark.long)])


@either_loop(is_short=True)
def test_dropout_takes_the_same_pairs_in_both_passes(place, agent):
    rate, given = 0.25, [x.to(place) for x in operands(50, 40, heads=(4, 2), depth=40)]

    def dropping(*x):
        return attend(*x, dropout_p=rate, enable_gqa=True)

    def seeded(*inputs):
        torch.manual_seed(1)
        return variants.with_gradients(compiled(dropping, agent), 3)(*inputs)

    identity = torch.eye(40, dtype=torch.bfloat16, device=place).repeat(1, 2, 1, 1)
    kept = seeded(*given[:2], identity)[0] != 0

    def plain(queries, keys, values):
        keys, values = (x.repeat_interleave(2, 1) for x in (keys, values))
        return ((queries @ keys.mT / 40**0.5).softmax(-1) * kept / (1 - rate)) @ values

    plain = variants.with_gradients(plain, 3)
    accuracy.check(seeded(*given), plain(*given), plain(*(x.double() for x in given)))
    assert abs(kept.float().mean() - (1 - rate)) < 0.02
    # Pairs that share a draw, neighbours and heads all agree only as often as chance has it.
    for axis, distance in ((1, 1), (1, 2), (2, 1), (2, 4), (3, 1), (3, 8)):
        agreement = (kept == kept.roll(distance, axis)).float().mean()
        assert abs(agreement - (rate**2 + (1 - rate) ** 2)) < 0.03


@pytest.mark.long
def test_dropout_differs_between_calls_and_layers_at_sizes_that_vary(place):
    def twice(*x):
        return torch.stack([attend(*x, dropout_p=0.5) for _ in range(2)])

    ours = variants.with_gradients(compiled(twice, "tma", dynamic=True, verify=True), 3)
    for rows, keys in ((70, 90), (67, 81)):
        given = [x.to(place) for x in operands(rows, keys)]
        first, second = (ours(*given)[0] for _ in range(2))
        assert not torch.equal(first, second) and not torch.equal(*first)


@pytest.mark.long
def test_a_check_cannot_judge_attentions_dropout(place):
    def dropping(*x):
        return attend(*x, dropout_p=0.5)

    given = [x.to(place) for x in operands(20, 40)]
    assert accuracy.check_call(dropping, compiled(dropping, "staged"), given).doubt


@either_loop()
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 70, 90), (4, 70, 90), (2, 1, 1, 90), (70, 1)], ids=str)
def test_a_bias_gets_its_gradient(place, agent, shape, is_deterministic):
    def biased(*x):
        return attend(*x, enable_gqa=True)

    given = [x.to(place) for x in (*variants.heads(counts=(4, 2)), torch.randn(shape).bfloat16())]
    count = 3 if shape == (70, 1) else 4  # That bias has no effect, and its gradient no scale.
    sides = (variants.with_gradients(x, 4) for x in (biased, compiled(biased, agent)))
    sides = [lambda *x, side=side: side(*x)[: 1 + count] for side in sides]
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        with recording() as ran:
            accuracy.check_call(*sides, given)
    finally:
        torch.use_deterministic_algorithms(False)
    text = "".join(kernel.sass for program, _ in ran for kernel in program.kernels)
    assert not is_deterministic or "tmaadd" not in text


@pytest.mark.long
def test_a_bias_gets_its_gradient_at_sizes_that_vary(place):
    def biased(*x):
        return attend(*x)

    ours = variants.with_gradients(compiled(biased, "tma", dynamic=True), 4)
    for batch, rows, keys in ((5, 70, 90), (6, 67, 81)):
        given = *variants.heads(rows, keys, batch=batch), torch.randn(2, rows, keys).bfloat16()
        accuracy.check_call(variants.with_gradients(biased, 4), ours, [x.to(place) for x in given])


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_the_backward_pass_is_one_kernel_unless_it_must_repeat(is_deterministic):
    given = [torch.empty(2, 16, 4096, 128, dtype=torch.bfloat16).requires_grad_() for _ in "qkv"]
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        kernels = h100.kernels_of(lambda *x: attend(*x, is_causal=True), given, trains=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert sum(x.schedule.count("attention by tma") for x in kernels) == 2 + is_deterministic
    assert any("cp.reduce" in x.ptx for x in kernels) != is_deterministic


@pytest.mark.long
@pytest.mark.parametrize("depth", [16, 72, 128, 192, 512])
def test_blocks_take_tile_after_tile(place, monkeypatch, depth):
    """On a card so small, they draw their tiles from a counter."""

    def causal(*x):
        return attend(*x, is_causal=True, enable_gqa=True)

    target = programs.target_of(place)._replace(multiprocessors=2)
    monkeypatch.setattr(programs, "target_of", lambda _: target)
    monkeypatch.setattr(Target, "l2_bytes", 1 << 12)
    given = [x.to(place) for x in variants.heads(170, 170, depth, (4, 2), batch=3)]
    sides = causal, compiled(causal, "tma")
    if depth <= 256:
        sides = (variants.with_gradients(side, 3) for side in sides)
    with recording() as ran:
        accuracy.check_call(*sides, given)
    assert any("USE.ticket" in x.sass for x in ran[0][0].kernels)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("keys", [2, 3, 8, 33])
def test_gradients_with_few_keys_err_at_most_twice_as_much_as_the_formulas(place, keys, dtype):
    def plain(queries, keys, values, _):
        return attend(queries, keys, values)

    given = [x.to(place) for x in variants.heads(130, keys, 64, dtype=dtype)]
    given.append(torch.randn_like(given[0]))
    formula = heads.with_gradients(plain)
    with sdpa_kernel(SDPBackend.MATH):
        eager, exact = formula(*given, None), formula(*(x.double() for x in given), None)
    ours = heads.with_gradients(compiled(plain, "tma"))(*given, None)
    accuracy.check(ours, eager, exact)
    for own, theirs, right in zip(ours, eager, exact, strict=True):
        assert (own - right).norm() <= 2 * (theirs - right).norm()


@pytest.mark.parametrize("depth, width", [(16, 1), pytest.param(1, 1, marks=pytest.mark.long)])
def test_tma_takes_heads_of_one_coordinate(place, hopper, depth, width):
    def plain(queries, keys, values, _):
        return attend(queries, keys, values)

    shapes = (70, depth), (50, depth), (50, width), (70, width)
    given = [torch.randn(1, 2, *shape).bfloat16().to(place) for shape in shapes]
    sides = plain, compiled(plain, "tma")
    with recording() as ran:
        accuracy.check_call(*map(heads.with_gradients, sides), [*given, None])
    assert any("attention by tma" in x.schedule for x in ran[0][0].kernels)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("depth", [320, 512])
def test_gradients_of_the_widest_heads_on_a_gpu(gpu, depth, is_causal):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    given = [x.to(gpu.location) for x in variants.heads(1100, 1100, depth, (8, 8))]
    function = functools.partial(attend, is_causal=is_causal)
    ours = torch.compile(lambda *x: function(*x), backend="ptxgym", options={"strict": True})
    formula = variants.with_gradients(function, 3)
    with sdpa_kernel(SDPBackend.MATH):
        eager, exact = formula(*given), formula(*(x.double() for x in given))
    accuracy.check(variants.with_gradients(ours, 3)(*given), eager, exact)


def test_both_passes_repeat_bit_for_bit_in_deterministic_mode_on_a_gpu(gpu):
    """There the blocks draw their tiles in another order each time."""
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    given = [x.to(gpu.location) for x in variants.heads(3000, 3000, 64, (8, 8), batch=4)]
    ours = torch.compile(lambda *x: attend(*x, is_causal=True), backend="ptxgym")
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (variants.with_gradients(ours, 3)(*given) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(torch.equal, first, other)) for other in others)
