import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import profile

from ptxgym.benchmarks.peers.torch_networks import resnet18, vgg16
from ptxgym.nn_ptx import convert, swap_operation, where_possible
from ptxgym.nn_ptx.backend import FallbackWarning
from ptxgym.nn_ptx.backend.explaining import recording
from ptxgym.ptx_kernels.conv import ALGORITHMS
from ptxgym.ptx_kernels.gemm import Product, add_product
from ptxgym.ptx_kernels.launching import Launches
from support.cards import AssemblingCard
from support.kernels import needs_toolkit
from support.layers import Calls
from support.marks import long_except

# All that PyTorch may do for a converted model: allocate, and make views.
MOVES_NO_DATA = (
    "empty",
    "new_empty",
    "zero",
    "full",
    "fill_",
    "detach",
    "view",
    "permute",
    "as_strided",
)
MOVES_NO_DATA += ("set_", "alias", "to", "contiguous", "result_type", "resolve_", "select")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6)
        self.shared, self.late_norm = (
            nn.Conv2d(6, 6, 3, padding="same", groups=2),
            nn.BatchNorm2d(6),
        )
        self.kernel, self.head = nn.Parameter(torch.randn(6, 6, 1, 1)), nn.Linear(6 * 9, 5)
        self.pool, self.drop = nn.AvgPool2d(2, ceil_mode=True), nn.Dropout()
        for norm in (self.norm, self.late_norm):
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
            norm.weight.data = torch.tensor([1, 0, -2, 0.5, 3, -1])

    def forward(self, x):
        x = self.norm(self.first(x))
        before = x
        functional.relu(x, inplace=True)
        x += self.shared(torch.relu(self.shared(x)))
        x = self.late_norm(x + before.mean((2, 3), keepdim=True)).relu()
        x = functional.conv2d(self.pool(x), self.kernel, stride=2) + functional.max_pool2d(
            x, 4, ceil_mode=True
        )
        x = self.drop(x.reshape(x.size(0), x.shape[1] * 9))
        return functional.softmax(self.head(x) + self.head(x), dim=1), before


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


def assert_matches(fast, model, x, tolerance=1e-4):
    """Returns the arithmetic that PyTorch does in a second call."""
    found = fast(x)
    with profile() if not x.is_cuda else contextlib.nullcontext() as recorder:
        fast(x)
    expected = copy.deepcopy(model).double().to(x.device)(x.double().contiguous())
    for ours, exact in zip(
        *(y if isinstance(y, tuple) else [y] for y in (found, expected)), strict=True
    ):
        assert ours.device == x.device and ours.dtype == x.dtype
        torch.testing.assert_close(
            ours.double(), exact, rtol=0, atol=tolerance * exact.abs().max().item()
        )
    names = {event.name for event in recorder.events()} if recorder else set()
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    return {name for name in names if not name.startswith(MOVES_NO_DATA)}


@pytest.mark.parametrize(
    ("algorithm", "precision"),
    [
        (None, "split"),
        ("direct", None),
        pytest.param("implicit gemm", "split", marks=pytest.mark.long),
    ],
)
def test_every_layer_of_a_converted_model_runs_in_ptx(device, algorithm, precision):
    model, x = Mixed().eval(), torch.randn(2, 3, 11, 11, device=device.location)
    fast = convert(model, {"conv2d": algorithm}, precision=precision)
    with recording() as ran:
        assert assert_matches(fast, model, x) == set()
    calls = [step for step in ran[0][0].executable.steps if hasattr(step, "function")]
    assert [call.arguments[-2] for call in calls] == ([algorithm] * 4 if algorithm else [])
    assert_matches(fast, model, x.contiguous(memory_format=torch.channels_last))
    assert type(model.first) is nn.Conv2d and model.first.weight.device.type == "cpu"


def test_a_list_ends_with_the_functional_calls_and_a_function_sees_each_shape(cpu):
    model, x, seen = Mixed().eval(), torch.randn(2, 3, 11, 11), []

    def by_shape(layer, shape):
        seen.append((type(layer), shape))
        return "gemm" if layer.groups > 1 else "direct"

    for choice in (["direct", "gemm", "direct"], by_shape):
        with recording() as ran:
            copy.deepcopy(convert(model, choice))(x)
        calls = [step for step in ran[0][0].executable.steps if hasattr(step, "function")]
        assert [call.arguments[-2] for call in calls] == ["direct", "gemm", "gemm", "direct"]
    assert (seen[0], seen[-1]) == ((nn.Conv2d, (2, 3, 11, 11)), (nn.Conv2d, (2, 6, 6, 6)))
    with pytest.raises(ValueError, match="2 algorithms for 1 convolutions"):
        convert(model, ["direct"] * 4)(x)


@pytest.mark.parametrize(
    ("precision", "used"), [(None, "split"), ("tf32", "tf32"), ("fp16", "f16")]
)
def test_the_precision_reaches_the_compilers_kernels(cpu, precision, used):
    model, x = nn.Linear(64, 32), torch.randn(32, 64)
    with recording() as ran:
        assert_matches(convert(model, precision=precision), model, x, 2e-3)
    assert {kernel.precision for kernel in ran[0][0].kernels} - {""} == {used}


def test_it_takes_more_shapes_than_dynamo_would_and_sees_new_hooks(cpu):
    model = nn.Sequential(nn.ReLU())
    fast = convert(model)
    with recording() as ran:
        for size in range(1, 11):
            fast(torch.ones(size))
    assert len(ran) == 10
    fast.layers[0].register_forward_hook(lambda _layer, _inputs, result: result + 1)
    assert fast(torch.ones(1)).item() == 2


@pytest.mark.parametrize("algorithm", long_except([*ALGORITHMS, "guess"], "winograd"))
def test_whole_networks_match_pytorch_under_each_algorithm(device, algorithm):
    if not device.is_gpu and algorithm not in ("direct", "winograd"):
        pytest.skip("the CPU device has the algorithms' own tests")
    x = torch.randn(2, 3, *(224, 224) if device.is_gpu else (32, 32), device=device.location)
    for model in (vgg16(1 if device.is_gpu else 16), resnet18()):
        fast = convert(model, {"conv2d": where_possible(algorithm, "direct")}).to(x.device)
        assert assert_matches(fast, model, x) == set()


def test_batch_norm_after_a_convolution_gives_the_known_answer(device):
    model = nn.Sequential(nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3, eps=1)).eval()
    values = [2, 3, torch.tensor([4, 0, -4]), 5, 1, 3]
    for tensor, value in zip(model.state_dict().values(), values, strict=False):
        tensor[...] = value
    found = convert(model, "direct")(torch.ones(1, 1, 1, 1, device=device.location))
    assert found.ravel().tolist() == [13, 5, -3]


@needs_toolkit
def test_a_float64_layer_may_be_asked_to_sum_in_float32():
    card = AssemblingCard(90)
    a, out = card.empty((1, 8, 8), "f8"), card.empty((1, 8, 8), "f8")
    add_product(launches := Launches(), Product(a, a, out, "fp32"))
    launches()
    assert card.launched[-1] == "matmul_registers"


def small():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.Tanh(), nn.Sequential(nn.Conv2d(5, 3, 3, stride=2)))


def test_swapping_keeps_the_parameters_and_follows_their_changes(device):
    model, seen = small().to(device.location), []
    original, x = copy.deepcopy(model), torch.randn(2, 3, 9, 9, device=device.location)

    def by_shape(layer, shape):
        seen.append((type(layer), shape))
        return "direct"

    for choice in (
        None,
        ["winograd", "direct"],
        lambda x: "direct" if x.stride[0] > 1 else "winograd",
        by_shape,
    ):
        swap_operation("conv2d", model, choice)
        assert assert_matches(model, original, x) == ({"tanh"} if not device.is_gpu else set())
    assert seen == [(nn.Conv2d, (2, 3, 9, 9)), (nn.Conv2d, (2, 5, 7, 7))] * 2
    other = small()
    model.load_state_dict(other.state_dict())
    assert_matches(model, other, x)
    assert_matches(model, other, x[0, :, ::1, 1:])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("conv2d", ["direct"]), "1 algorithms for 2 convolutions"),
        (("conv2d", ["direct", "fastest"]), "unknown algorithm 'fastest'"),
        (("conv2d", "winograd"), r"layer 2\.0: winograd cannot take stride 2; these can: direct"),
        (("conv2d", lambda layer: None), "unknown algorithm None"),
        (("linear", "direct"), "unknown operation"),
    ],
)
def test_a_refused_swap_leaves_the_model_unchanged(arguments, cause):
    model = small()
    before = list(model.modules())
    with pytest.raises(ValueError, match=cause):
        swap_operation(arguments[0], model, arguments[1])
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("function", "cause", "left"),
    [
        (lambda x: torch.linalg.det(x[0]) + 1, "det", "_linalg_det"),
        (lambda x: x.cos() if x.sum() > 0 else -x, "branch", "is_nonzero"),
    ],
)
def test_what_the_compiler_cannot_take_is_named(cpu, function, cause, left):
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1), Calls(function)), torch.randn(1, 3, 4, 4)
    with pytest.raises(ValueError, match=f"cannot run in PTX: .*{cause}"):
        convert(model)(x)
    with pytest.warns(FallbackWarning, match=cause):
        arithmetic = assert_matches(convert(model, fallback=True), model, x)
    assert left in arithmetic and not any("conv" in name for name in arithmetic)


@pytest.mark.parametrize("algorithm", [None, "direct"])
def test_layers_that_cannot_be_swapped_are_compiled(cpu, algorithm):
    padded = nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")
    model = nn.Sequential(
        padded, nn.GELU(), nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1))
    )
    assert assert_matches(convert(model, algorithm), model, torch.randn(1, 3, 4, 4)) == set()
    with pytest.raises(ValueError, match=r"'reflect'.*parametrization"):
        swap_operation("conv2d", model)


def test_gradients_and_bad_inputs_are_errors(device):
    model, x = nn.Conv2d(3, 3, 3), torch.ones(1, 3, 5, 5, device=device.location)
    fast = convert(model, "direct")
    for given in (x, x.clone().requires_grad_()):
        with pytest.raises(RuntimeError, match="for inference"):
            (fast(given).sum() + given.sum()).backward()
    changed = x.clone().requires_grad_() * 1
    convert(nn.ReLU(inplace=True))(changed)
    with pytest.raises(RuntimeError, match="for inference"):
        changed.sum().backward()
    swap_operation("conv2d", swapped := nn.Sequential(model).to(x.device), "direct")
    with pytest.raises(RuntimeError, match="for inference"):
        swapped(x).sum().backward()
    for layer in (fast, swapped):
        with pytest.raises((ValueError, RuntimeError), match="x has 2 channels"):
            layer(x[:, :2])
        with pytest.raises((TypeError, RuntimeError), match="float64"):
            layer(x.double().contiguous())


def test_launches_keep_their_place_in_a_side_stream_and_its_graph(gpu):
    model, stream = Mixed().eval().cuda(), torch.cuda.Stream()
    fast, x = convert(model, "implicit gemm", precision="split"), torch.randn(2, 3, 11, 11).cuda()
    expected, late = fast(x)[0], torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), torch.no_grad():
        torch.cuda._sleep(200_000_000)
        assert torch.equal(fast(late.copy_(x))[0].clone(), expected)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            found = fast(late)[0]
        late.neg_()
        graph.replay()
        assert torch.equal(found, fast(-x)[0])


def test_a_model_that_is_dropped_frees_its_weights_and_its_programs(cpu):
    fast = convert(nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU()))
    with recording() as ran:
        fast(torch.ones(1, 3, 2, 2))
    held = weakref.ref(fast.layers[0].weight), weakref.ref(ran.pop()[0])
    del fast
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in held] == [None, None]
