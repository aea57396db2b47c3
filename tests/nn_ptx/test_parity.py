"""A converted model gives what eager PyTorch gives: values, types, strides and changed inputs."""

import copy
import json
import os
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from ptxgym.nn_ptx import convert
from support.marks import long_except


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.conv, self.norm = function, nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        self.leaky, self.head = nn.LeakyReLU(0.5, inplace=True), nn.Linear(5, 2)
        self.register_buffer("offset", torch.randn(3, 1, 1))
        self.register_buffer("kernel", torch.randn(3, 3, 1, 1))
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x, *others, **options):
        return self.function(self, x, *others, **options)


class Pair(Model):
    def forward(self, x, y):
        return self.function(self, x, y)


def assert_same(model, *inputs, fast=None, calls=2, strides=True, **options):
    """Without `fast`, the model must convert with no fallback. `options` go to each call."""
    model, fast = copy.deepcopy(model).to(inputs[0].device), fast or convert(model, "implicit gemm")
    for _ in range(calls):
        ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
            found, expected = fast(*ours, **options), model(*theirs, **options)
        assert pytree.tree_structure(found) == pytree.tree_structure(expected)
        for x, y in zip(*map(pytree.tree_leaves, ([found, ours], [expected, theirs])), strict=True):
            loose = {torch.float16: 5e-3, torch.bfloat16: 4e-2}.get(y.dtype, 1e-4)
            torch.testing.assert_close(x, y, rtol=loose, atol=loose, equal_nan=True)
            assert not strides or y.is_cuda or x.is_contiguous() == y.is_contiguous()


def maps(device, dtype=torch.float32):
    torch.manual_seed(1)
    return torch.randn(2, 3, 4, 5).to(device.location, dtype)


def doubled(m, x):
    k = h = m.conv(x)
    h *= 2
    return k + h


def through_a_slice(m, x):
    y = m.conv(x)
    y[:, :2].relu_()
    return y


def under_a_view(m, x):
    y = m.conv(x)
    flat = y.flatten(1)
    y += x
    return flat, y


def before_a_fused_reader(m, x):
    y = m.conv(x)
    x.relu_()
    return y + x


def by_assignment(m, x):
    y = m.conv(x)
    y[:, 0] = x[:, 1]
    y.mT[..., 0].clamp_(min=0)
    torch.neg(y, out=x)
    return y.relu()


def into_a_constant(m, x):
    total = torch.zeros(2, 3, 4, 5)
    total[:, :2] = m.conv(x)[:, :2].cpu()
    return total * 2


def with_state(m, x):
    before, m.before = getattr(m, "before", 0), m.conv(x)
    return m.before + before


def with_a_counter(m, x):
    m.offset += 1
    return x + m.offset


IN_PTX = {
    "a slice in place": through_a_slice,
    "a view of a sum in place": under_a_view,
    "an input in place": before_a_fused_reader,
    "an alias from dropout": lambda m, x: (functional.dropout(x, training=False).relu_(), x + x),
    "softmax, then view": lambda m, x: x.softmax(1).view(1, -1),
    "a transposed sum": lambda m, x: (
        (x.transpose(2, 3).relu() + x.transpose(2, 3)).transpose(2, 3).view(-1)
    ),
    "a broadcast sum": lambda m, x: m.offset + m.conv(x)[:, :, :1] + x[0, 0, 0, 0],
    "scalars": lambda m, x: (x[0, 0, 0, 0] + x[1, 1, 1, 1]).relu().softmax(0),
    "nothing": lambda m, x: m.head(m.norm(m.conv(x[:0])).relu() + x[:0]).softmax(1),
    "means": lambda m, x: (x[None].mean((2, 3)), x[0, 0].mean((-1, -2), keepdim=True)),
    "a list and a dictionary": lambda m, x: [{"y": m.head(x[0])}, functional.conv2d(x, m.kernel)],
    "pools of views": lambda m, x: functional.max_pool2d(x.permute(0, 3, 1, 2)[:, 1:], 2),
    "a module in place": lambda m, x: m.conv(x) + m.leaky(x),
    "an operator in place": doubled,
    "assignment": by_assignment,
    "a constant in place": into_a_constant,
    "state": with_state,
    "a counter": with_a_counter,
}


@pytest.mark.parametrize("name", IN_PTX)
@pytest.mark.filterwarnings("error")
def test_in_ptx(device, name):
    model = Model(IN_PTX[name])
    assert_same(model, maps(device))
    assert_same(model.bfloat16(), maps(device, torch.bfloat16), calls=1)


TYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool]


@pytest.mark.parametrize("first", long_except(TYPES[:4], *TYPES[:2]))
def test_a_sum_takes_the_promoted_type(device, first):
    def sums(m, x, y):
        z = x.relu()
        z += y
        return x + y, y + m.conv(x), x + y[0, 0, 0, 0], z

    model = Pair(sums).to(first)
    for second in TYPES:
        assert_same(model, maps(device, first), maps(device, second), calls=1)
    one, large = torch.ones(1, device=device.location), torch.tensor([1e5], device=device.location)
    assert convert(Pair(lambda m, x, y: x + y))(one.half(), large).item() == 100001


def test_other_arguments_choose_the_path(device):
    model = Model(lambda m, x, skip=None, rectify=False: m.head(x) if skip is None else x + skip)
    fast, x = convert(model), maps(device)
    assert_same(model, x, fast=fast)
    assert_same(model, x, x, fast=fast)
    assert_same(model, x, fast=fast, skip=None)


def test_autocast_is_followed(device):
    model = Model(lambda m, x: m.head(m.norm(m.conv(x)).relu()))
    with torch.autocast(device.location[:4], torch.bfloat16):
        assert_same(model, maps(device))


STEPS = [
    lambda m, a, b: m.conv(a),
    lambda m, a, b: m.norm(a),
    lambda m, a, b: a.relu(),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: a + b,
    lambda m, a, b: a.add_(b.relu()),
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: a.reshape(2, -1).view(2, 3, 3, 3),
    lambda m, a, b: a.permute(0, 3, 1, 2),
    lambda m, a, b: a.transpose(2, 3),
    lambda m, a, b: a.softmax(2),
    lambda m, a, b: functional.avg_pool2d(a, 3, 1, 1),
    lambda m, a, b: (a[1:].relu_(), a)[1],
    lambda m, a, b: a.mul_(-0.5),
    lambda m, a, b: m.leaky(a),
]


@pytest.mark.parametrize(
    "seed", long_except(range(24 * int(os.environ.get("PTXGYM_FUZZ", 1))), *range(12))
)
def test_random_programs_of_views_and_changes_in_place(cpu, seed):
    def program(m, x):
        values = [x]
        for step, first, second in steps:
            values.append(step(m, values[first], values[second]))
        return values[-1], values[returned]

    rng = random.Random(seed)
    places = [range(count) for count in range(1, 10)]
    steps = [(rng.choice(STEPS), rng.choice(x[-2:]), rng.choice(x)) for x in places]
    model, x, returned = Model(program), torch.randn(2, 3, 3, 3), rng.randrange(10)
    fast = convert(model, "implicit gemm", precision="split")
    # PyTorch's tracing keeps a transposed layout through a batch norm, and its CPU kernel does not.
    has_norm = any(step is STEPS[1] for step, _, _ in steps)
    assert_same(model, x, fast=fast, calls=1, strides=not has_norm)


def test_it_loads_the_originals_weights_and_its_own(device):
    def function(m, x):
        return m.norm(functional.conv2d(m.conv(x), m.kernel)) + m.offset * 2

    model, other, x = Model(function), Model(function), maps(device)
    for value in other.state_dict().values():
        value += 1
    fast, first = convert(model, "direct"), convert(model, "direct").state_dict()
    assert_same(model, x, fast=fast)
    fast.load_state_dict(other.state_dict())
    assert_same(other, x, fast=fast)
    assert_same(other, x, fast=copy.deepcopy(fast))
    fast.load_state_dict(first)
    assert_same(model, x, fast=fast)
    with pytest.raises(RuntimeError, match=r"Missing.*conv\.weight"):
        fast.load_state_dict({k: v for k, v in first.items() if "conv.weight" not in k})


def test_it_loads_what_the_first_release_saved(cpu):
    saved = json.loads((Path(__file__).parents[1] / "fixtures/converted_keys_v1.json").read_text())
    models = [Model(lambda m, x: m.norm(functional.conv2d(x, m.kernel))), nn.Conv2d(3, 3, 1)]
    for model, shapes in zip(models, saved, strict=True):
        fast = convert(model, "direct")
        fast.load_state_dict({name: torch.ones(shape) for name, shape in shapes.items()})
        for value in model.state_dict().values():
            value.fill_(1)
        assert_same(model, maps(cpu), fast=fast)


def test_a_replay_follows_inputs_and_weights_and_keeps_earlier_results(gpu):
    model = Model(lambda m, x: m.head(m.leaky(m.norm(m.conv(x))) + x)).cuda()
    fast, inputs = convert(model, "direct"), [maps(gpu) * n for n in range(1, 5)]
    results = [fast(x) for x in (*inputs, inputs[0][:1], inputs[1][:1], inputs[0])]
    with torch.backends.cudnn.flags(enabled=False):
        for found, x in zip(
            results, (*inputs, inputs[0][:1], inputs[1][:1], inputs[0]), strict=True
        ):
            torch.testing.assert_close(found, model(x))
    with pytest.raises(RuntimeError, match="for inference"):
        results[-1].sum().backward()
    with torch.no_grad():
        for changed in (model, fast.layers):
            changed.conv.weight *= 3
    assert_same(model, inputs[0], fast=fast, calls=3)
