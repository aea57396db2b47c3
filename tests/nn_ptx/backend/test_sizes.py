"""One program for each bucket of sizes, right at every size in it."""

import itertools
import random
import re
import warnings

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

from ptxgym.compiler import Rule
from ptxgym.compiler.scheduling.loops import Schedule
from ptxgym.nn_ptx.backend import FallbackWarning, RecompileWarning, accuracy, compiled
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.nn_ptx.backend.sizes.buckets import bucket_of
from support import buckets, tma_layers
from support.agents import Plausible, Using
from support.gradients import with_gradients
from support.layers import moved
from support.marks import long_except

attend = functional.scaled_dot_product_attention


def weight(*shape, dtype=torch.float32):
    """Dynamo keeps a parameter's shape static."""
    generator = torch.Generator().manual_seed(sum(shape))
    return nn.Parameter((randn(shape, generator=generator) / shape[-1] ** 0.5).to(dtype))


@pytest.fixture
def programs_for(place, monkeypatch):
    """Holds a function to eager PyTorch for each of some inputs, and returns what ran."""
    monkeypatch.setattr("ptxgym.nn_ptx.backend.sizes.buckets._CALL_SECONDS", -1)  # No growth.

    def check(function, calls, trains=False, **options):
        options = {"strict": True} | options
        ours = torch.compile(function, backend="ptxgym", dynamic=True, options=options)
        wrapped = with_gradients if trains else torch.no_grad()
        each = []
        for inputs in calls:
            inputs = [on(place, x, trains) for x in inputs]
            with recording() as ran:
                accuracy.check_call(wrapped(function), wrapped(ours), inputs)
            each.append([program for program, _ in ran])
        return each

    return check


def on(place, x, trains):
    if not isinstance(x, torch.Tensor):
        return x
    if isinstance(x, nn.Parameter):
        return nn.Parameter(x.detach().to(place))
    return moved(x, place).requires_grad_(trains and x.is_floating_point())


def is_one_program(each):
    return all(list(map(id, programs)) == list(map(id, each[0])) for programs in each)


def traces_of(function, calls):
    graphs = []
    traced = torch.compile(function, backend=lambda x, _: graphs.append(x) or x, dynamic=True)
    for inputs in calls:
        traced(*inputs)
    return len(graphs)


def edges(n, m):
    return torch.randint(n, (m,)), torch.randint(-n, n, (m,))


def heads(batch, lines, count=2, dtype=torch.float32):
    x = randn(batch, lines, count, 16, dtype=dtype).transpose(1, 2)
    for dim in (1, 3):
        torch._dynamo.mark_static(x, dim)
    return x


def encoder_layer(x, mask, qkv, out):
    batch, length, _ = x.shape
    parts = functional.linear(x, qkv).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
    mixed = attend(*parts.unbind(0), mask[:, None, None]).transpose(1, 2).flatten(2)
    return functional.layer_norm(x + functional.linear(mixed, out), (32,))


def messages(x, i, j, w):
    sent = functional.linear(torch.cat([x[i], x[j]], 1), w).relu()
    return torch.zeros_like(x).index_add(0, i, sent).square().mean()


def image_layers(x, first, second):
    x = functional.max_pool2d(functional.conv2d(x, first, padding=1).relu(), 3, 2, 1)
    x = functional.batch_norm(x, None, None, training=True)
    return functional.avg_pool2d(functional.conv2d(x, second, stride=2, padding=1), 2)


def decoding(q, k, v, keys, values):
    keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
    return attend(q, keys, values, enable_gqa=True), keys, values


# Each has a function, what makes its inputs for two sizes, and whether to take gradients too.
CASES = {
    "reductions": (
        lambda x: (x.softmax(1) + x.amax(0), x.argmin(1), x.argmax(), x.var(), (x > -9).all(0)),
        lambda n, m: [randn(n, m) - 5],
        True,
    ),
    "scans": (
        lambda x: (x.cumsum(1), x.sort(0), x.topk(2, 1), x.cummin(0), x.flip(0, 1)),
        lambda n, m: [randn(n, m)],
        False,
    ),
    "views": (
        lambda x: (x[1:, -2:], x[:, -1], x.T.reshape(-1)[3:] * 2, x.view(x.shape[::-1]) + x.T),
        lambda n, m: [randn(n, m)],
        False,
    ),
    "pieces": (
        lambda x, y: functional.pad(torch.cat([x, y * 2, x[2:]]), (1, 2, 3, 0)).roll(2, 0)[::2],
        lambda n, m: [randn(n, 5), randn(m, 5)],
        True,
    ),
    "strided": (
        lambda x, y: (x + y).sum(1),
        lambda n, m: [randn(n, m + 30)[:, 1 : m + 1], randn(1, m).expand(n, m)],
        False,
    ),
    "integers": (
        lambda x, n, m: (x * n - m, x[: n // 2] / m, torch.arange(m, m + n), x.shape[0] + m),
        lambda n, m: [randn(m), n, -m * m],
        False,
    ),
    "matmuls": (
        lambda a, b: (a @ b).relu() @ b.T,
        lambda n, m: [randn(2 * n, 2 * m), randn(2 * m, 48)],
        True,
    ),
    "encoder": (
        encoder_layer,
        lambda n, m: [randn(n, m, 32), randn(n, m) > -1, weight(96, 32), weight(32, 32)],
        True,
    ),
    "causal": (
        lambda q, k, v: attend(q, k, v, is_causal=True),
        lambda n, m: [
            heads(1, 4 * m, 2, torch.half),
            *(heads(1, 4 * n, 2, torch.half) for _ in "kv"),
        ],
        True,
    ),
    "decoding": (
        decoding,
        lambda n, m: [heads(n, 1, 4), heads(n, 1), heads(n, 1), heads(n, 16 * m), heads(n, 16 * m)],
        False,
    ),
    "loss": (
        lambda i, table, y: functional.cross_entropy(table[i].flatten(0, 1), y.flatten()),
        lambda n, m: [torch.randint(9, (n, m)), weight(9, 40), torch.randint(40, (n, m))],
        True,
    ),
    "messages": (messages, lambda n, m: [randn(n, 8), *edges(n, 4 * m), weight(8, 16)], True),
    "images": (
        image_layers,
        lambda n, m: [randn(2, 4, 2 * n, m), weight(8, 4, 3, 3), weight(8, 8, 3, 3)],
        True,
    ),
    "resizing": (
        lambda x: functional.interpolate(functional.group_norm(x, 2), None, 1.5, "bilinear"),
        lambda n, m: [randn(1, 4, n, m)],
        True,
    ),
    "writes": (
        lambda x, cache, at: (cache.index_copy_(0, at, x[:2]).sum(0), x.mul_(2)),
        lambda n, m: [randn(n, 6), randn(m, 6), torch.tensor([m - 1, 1])],
        False,
    ),
    "dropout": (lambda x: functional.dropout(x.view(-1, 4)), lambda n, m: [randn(n, m, 4)], True),
}
SIZES = [(10, 19), (9, 24), (12, 17)]  # Both ends of two buckets.
LONG = ("resizing", "causal", "encoder", "decoding")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * (x in LONG)) for x in CASES]
)
def test_one_program_is_right_throughout_its_bucket(programs_for, name):
    function, inputs, trains = CASES[name]
    calls = [inputs(*x) for x in SIZES]
    each = programs_for(function, calls, trains, agent="rule")
    # PyTorch 2.11 traces a pool again, for any backend, when a size changes its parity.
    expected = traces_of(function, calls) if name == "images" else 1
    assert len({tuple(map(id, programs)) for programs in each}) == expected


def test_there_are_two_buckets_for_each_doubling():
    ends = sorted({bucket_of(size) for size in range(2, 4097)})
    assert all(low <= size <= high for size in range(5000) for low, high in [bucket_of(size)])
    assert all(a[1] + 1 == b[0] for a, b in itertools.pairwise(ends))
    assert all(c[1] >= 2 * a[1] for a, c in zip(ends, ends[2:], strict=False))


class _SameSchedules(Rule):
    def schedule(self, work, target):
        return Schedule(True, 1, 2, 2, 16) if work.column.size > 1 else Schedule(False, 1, 2, 32)


def test_a_new_bucket_runs_the_same_ptx_if_its_schedules_are_the_same(programs_for):
    def function(x, at):
        return x.softmax(1), x[:, at] * 2

    # A block's 64 elements divide some of these buckets' rooms, and not the others'.
    calls = [[randn(5, n, 3), torch.randint(-n, n, (n + 1,))] for n in (90, 120, 180, 250)]
    each = [program.kernels for (program,) in programs_for(function, calls, agent=_SameSchedules())]
    assert len({tuple(kernel.numbers for kernel in kernels) for kernels in each}) == 4
    assert len({tuple(kernel.ptx for kernel in kernels) for kernels in each}) == 1


@pytest.mark.parametrize("unit", ["tma", pytest.param("mma", marks=pytest.mark.long)])
def test_a_matmul_keeps_its_ptx_whether_or_not_its_tiles_fill_a_bucket(programs_for, hopper, unit):
    def function(x, weight, table):
        return (functional.linear(x, weight) + table[: x.shape[1]]).transpose(0, 1).contiguous()

    given = weight(64, 64, dtype=torch.half), weight(512, 64, dtype=torch.half)
    calls = [[randn(3, n, 64).half(), *given] for n in (96, 128, 170)]
    for x, *_ in calls:
        torch._dynamo.mark_static(x, 0)
    each = programs_for(function, calls, agent=Using(unit, width=64, parts=1))
    matmuls = [x for (program,) in each for x in program.kernels if x.multiplications]
    assert len({x.numbers for x in matmuls}) == 3 and len({x.ptx for x in matmuls}) == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "others"), [("bert", 0), ("llama", 3), ("graphs", 1), ("images", 2)]
)
def test_a_models_new_buckets_reuse_its_kernels(name, others):
    """The `others` keep their own schedules but get other work, such as more splits to combine."""
    counts = buckets.reuse(buckets.kernels_by_bucket(name, agent="rule"))
    assert counts["unchanged and reused"] >= counts["unchanged"] - others > 0


def _steps(rng):
    """Each takes the newest value, and any earlier one. All keep three axes."""
    axis, other = rng.sample(range(3), 2)

    def index(a):
        return (torch.arange(a.shape[axis], device=a.device) * 5 + 1) % a.shape[axis]

    def square(a):
        return a.mT @ a / a.shape[1]

    return [
        lambda a, b: a.tanh() * b.mean(),
        lambda a, b: a.transpose(axis, other),
        lambda a, b: a.flatten(0, 1).softmax(0).view(a.shape) + a,
        lambda a, b: a.reshape(a.shape[::-1]),
        lambda a, b: a.flatten(1).cumsum(1).view(a.shape) / a.shape[1],
        lambda a, b: a.flip(axis) + a,
        lambda a, b: torch.cat([a, a.narrow(axis, 1, a.shape[axis] - 1)], axis),
        lambda a, b: functional.pad(a, (2, 1), value=0.5)[..., ::2],
        lambda a, b: a - a.amax((axis, other), keepdim=True),
        lambda a, b: a.var(axis, correction=0, keepdim=True) + a,
        lambda a, b: a.log_softmax(axis),
        lambda a, b: a.index_select(axis, index(a)),
        lambda a, b: a.index_add(axis, index(a), a),
        lambda a, b: a.sort(axis, descending=other > axis)[0],
        lambda a, b: (a * a + 1).log() / a.abs().sum(axis, keepdim=True),  # NaN in the padding
        lambda a, b: a @ square(a),
        lambda a, b: a + a.select(axis, -1).unsqueeze(axis),
    ]


@pytest.mark.parametrize("seed", long_except(range(150), 0, 2))
def test_a_random_graph_on_both_sides_of_a_buckets_edge(programs_for, seed):
    rng = random.Random(seed)
    steps = [rng.choice(_steps(rng)) for _ in range(rng.randrange(2, 6))]

    def function(x):
        values = [x]
        for number, step in enumerate(steps):
            values.append(step(values[-1], values[number // 2]))
        return values[-1], values[len(values) // 2]

    ends = rng.sample([(5, 6), (7, 8), (9, 12), (13, 16), (25, 32), (49, 64)], 3)
    shapes = [[rng.randint(*x) for x in ends], *map(list, zip(*ends, strict=True))]
    shapes.append([*shapes[-1]])
    shapes[-1][rng.randrange(3)] += 1
    calls = [[randn(shape)] for shape in shapes]
    agent = Plausible(seed) if seed % 2 else "rule"
    each = programs_for(function, calls, seed % 3 == 1, agent=agent)
    assert all(program.executable.formulas for programs in each for program in programs)
    assert not is_one_program(each[2:])


def test_tma_stops_at_the_last_row(programs_for):
    class ByTma(Rule):
        def tiling(self, outcomes):
            (unit,) = (x for x in outcomes.tilings.units if x.layouts.one(0).unit == "tma")
            return unit.layouts.one(0)

    calls = [[randn(rows, 64).half(), weight(64, 64, dtype=torch.half)] for rows in (130, 192, 129)]
    each = programs_for(functional.linear, calls, agent=ByTma())
    (kernel,) = (x for x in each[0][0].kernels if x.maps)
    assert re.search(r"USE.range .*, I0, \S*R\d+", kernel.sass)  # Its count of tiles varies.
    assert is_one_program(each) and {x for x, _ in kernel.maps} & {x[0] for x in kernel.lengths}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60))
def test_a_random_layer_on_tma_with_sizes_that_vary(place, hopper, monkeypatch, seed):
    monkeypatch.setattr("ptxgym.nn_ptx.backend.sizes.buckets._CALL_SECONDS", -1)
    case = tma_layers.case if seed % 3 else tma_layers.reductions_case
    tma_layers.check(seed, place, case, varies=True)


def test_an_index_in_the_padding_is_out_of_range():
    ours = torch.compile(lambda x, i: x[i], backend="ptxgym", dynamic=True)
    assert ours(torch.arange(9), torch.tensor([8, -9])).tolist() == [8, 0]
    for index in (9, -10):
        with pytest.raises(IndexError, match="out of range"):
            ours(torch.arange(9), torch.tensor([0, index]))


def test_an_operator_that_is_left_to_pytorch_gets_real_sizes(programs_for):
    def function(x):
        return torch.linalg.det(x.mT @ x / x.shape[1]).cumsum(0)

    with pytest.warns(FallbackWarning, match="det"):
        each = programs_for(function, [[randn(n, m, 3)] for n, m in SIZES], strict=False)
    assert is_one_program(each)


def test_a_size_that_an_operator_needs_is_compiled_in_and_the_others_are_not(programs_for):
    calls = [[torch.arange(m).float(), randn(n) * m] for n, m in [(10, 19), (9, 19), (9, 20)]]
    each = programs_for(torch.searchsorted, calls)
    assert is_one_program(each[:2]) and not is_one_program(each)


def test_one_variants_condition_may_have_no_value_at_anothers_sizes():
    ours = torch.compile(functional.adaptive_avg_pool1d, backend="ptxgym")
    for x in (randn(2, 3, length) for length in (4, 5, 6)):
        torch.testing.assert_close(ours(x, 3), functional.adaptive_avg_pool1d(x, 3))


def test_compiling_for_each_size_is_reported():
    ours = torch.compile(lambda x: x.as_strided([2], [2]) + 1, backend="ptxgym", dynamic=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in range(4, 16):
            assert ours(torch.arange(size)).tolist() == [1, 3]
    (warning,) = (x for x in caught if x.category is RecompileWarning)
    assert "as_strided" in str(warning.message)


def test_what_a_graph_remembers_of_its_sizes_is_bounded(monkeypatch):
    made = []
    monkeypatch.setattr(compiled, "_MOST_LAYOUTS", 20)
    monkeypatch.setattr(compiled, "listeners", [lambda program, _: made.append(program)])
    ours = torch.compile(torch.sum, backend="ptxgym", dynamic=True)
    for size in range(129, 257):
        assert ours(torch.ones(size)) == size
    assert len(set(map(id, made))) == 2
