import gc
import math
import weakref

import pytest
import torch

from ptxgym.benchmarks.peers import torch_slices
from ptxgym.nn_ptx import detect_slices
from ptxgym.nn_ptx.slices import pool_slices
from ptxgym.ptx_kernels.slices import launchers


def inputs(device, shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    x, positions = (torch.randn(s, generator=generator, dtype=dtype) for s in (shape, shape[:3:2]))
    return [t.to(device.location).requires_grad_() for t in (x, 30 * positions)]


def results_and_gradients(operator, x, positions, *arguments, used=slice(None)):
    results = operator(x, positions, *arguments)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(0)
    grads = [torch.rand(y.shape, generator=generator).sub_(0.5).to(y) for y in results]
    return *results, *torch.autograd.grad(results[used], (x, positions), grads[used])


def compare(x, positions, *arguments, used=slice(None)):
    ours = detect_slices if len(arguments) == 2 else pool_slices
    found = results_and_gradients(ours, x, positions, *arguments, used=used)
    plain, exact = getattr(torch_slices, ours.__name__), (x.double(), positions.double())
    tolerance = 1e-8 if x.dtype == torch.float64 else 2e-5
    for a, b in zip(
        found, results_and_gradients(plain, *exact, *arguments, used=used), strict=True
    ):
        size = b.abs().max().item() if b.numel() and x.dtype == torch.float32 else 1
        assert a.dtype == x.dtype
        torch.testing.assert_close(a.double(), b, rtol=0, atol=tolerance * max(size, 1))


def test_the_worked_example(device):
    x = torch.tensor([[1, 0], [0, math.log(3)]], dtype=torch.float64, device=device.location)
    out, logits, boxes = detect_slices(
        x[None, None, None], x.new_zeros(1, 1, dtype=torch.long), 1, 3
    )
    torch.testing.assert_close(out[0, 0, 0], x * x.new_tensor([[0.25], [0.75]]))
    assert logits.ravel().tolist() == pytest.approx([1.073959217 * c for c in (1, 2, 3)], abs=2e-9)
    assert boxes[0, 0, 3].item() == pytest.approx(4 * 1.073959217, abs=4e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 2, 37, 7),
        (1, 1, 1, 1, 1),
        (1, 2, 1, 3001, 2),
        (1, 1, 2, 5, 4099),
        (2, 2, 3, 130, 64),
        (0, 2, 3, 4, 5),
        (2, 2, 3, 0, 5),
    ],
    ids=str,
)
def test_any_shape_matches_plain_pytorch(device, shape, dtype):
    compare(*inputs(device, shape, dtype), 0.3, 37)
    compare(*inputs(device, shape, dtype), 0.3)


@pytest.mark.long
def test_a_large_input_matches_plain_pytorch(device):
    compare(*inputs(device, (8, 16, 20, 256, 64), torch.float32), 0.125, 10)


def test_the_gpus_form_with_a_slice_in_shared_memory(device, monkeypatch):
    monkeypatch.setattr(
        launchers, "choose_form", lambda *_, **__: launchers.Form(64, 8, 4, 2, True)
    )
    x, positions = inputs(device, (1, 2, 2, 21, 36), torch.float32)
    compare(x, positions, 0.3, 3)


@pytest.mark.parametrize("scale", [1e-5, 1e5, 0, -2.5])
def test_extreme_scales(device, scale):
    for dtype in (torch.float32, torch.float64):
        compare(*inputs(device, (2, 2, 2, 9, 6), dtype), scale, 3)


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3)], ids=str)
def test_strided_inputs_and_unused_outputs(device, used):
    x, positions = inputs(device, (4, 2, 4, 6, 10))
    compare(x[::2, :, 1:, :, ::2].transpose(3, 4), positions.T[::2, 1:], 0.5, 3, used=used)


def test_far_positions_keep_their_sines(device):
    x, _ = inputs(device, (1, 1, 4, 5, 2))
    compare(x, x.new_tensor([[1e9, -123456.789, math.pi, 1e-9]]).requires_grad_(), 1, 2)


def test_pytorchs_own_checks_and_its_compiler(device):
    x, positions = inputs(device, (2, 2, 2, 3, 3))
    assert torch.autograd.gradcheck(lambda *given: detect_slices(*given, 0.7, 2), (x, positions))
    assert torch.autograd.gradcheck(lambda *given: pool_slices(*given, 0.7), (x, positions))
    for name, more in (("detect_slices", (0.7, 2)), ("pool_slices", (0.7,))):
        found = torch.library.opcheck(getattr(torch.ops.ptxgym, name), (x, positions, *more))
        assert set(found.values()) == {"SUCCESS"}
    # Inductor needs a C++ compiler on the CPU, which a fresh machine may not have.
    backend = "inductor" if device.is_gpu else "aot_eager"
    compiled = torch.compile(detect_slices, fullgraph=True, backend=backend)
    for scale in (0.7, 0.2):
        pairs = (
            results_and_gradients(f, x, positions, scale, 2) for f in (compiled, detect_slices)
        )
        assert all(map(torch.equal, *pairs))


def test_calls_repeat_exactly_keep_little_and_leak_nothing(device):
    x, positions = inputs(device, (3, 4, 5, 70, 12), torch.float32)
    first, saved = results_and_gradients(detect_slices, x, positions, 1, 3), []
    held = torch.cuda.memory_allocated() if device.is_gpu else 0
    for _ in range(5):
        assert all(
            map(torch.equal, first, results_and_gradients(detect_slices, x, positions, 1, 3))
        )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t.detach(), lambda t: t
    ):
        storage = weakref.ref(detect_slices(x, positions, 1, 3)[0].untyped_storage())
    gc.collect()
    assert saved == [x.shape, positions.shape, x.shape[:4]] and storage() is None
    assert not device.is_gpu or torch.cuda.memory_allocated() <= held


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": torch.ones(2, 3, 4)}, "5 dimensions"),
        ({"x": torch.ones(2, 1, 3, 1, 1, dtype=torch.int32)}, "not torch.int32"),
        ({"positions": torch.ones(3, 2)}, r"\[B, S\] = \(2, 3\)"),
        ({"positions": torch.ones(2, 3, device="meta")}, "positions on meta"),
        ({"num_classes": 0}, "at least 1"),
        ({"num_classes": 2.5}, "whole number"),
        ({"scale": math.nan}, "finite"),
    ],
)
def test_bad_input(change, cause):
    good = {
        "x": torch.ones(2, 1, 3, 1, 1),
        "positions": torch.ones(2, 3),
        "scale": 1,
        "num_classes": 2,
    }
    with pytest.raises((ValueError, TypeError), match=cause):
        detect_slices(**good | change)
