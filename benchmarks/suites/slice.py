"""`detect_slices`, forward and backward, against plain and compiled PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from ...nn_ptx.slices import detect_slices
from ...runtime.timing import Work
from ..harness.racing import checked_error, open_beside_torch, peak_bytes, race
from ..harness.results import row
from ..peers import torch_slices

SHAPE, CLASSES, SCALE = (32, 8, 10, 128, 64), 100, 0.125


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device = open_beside_torch(device_name)
    shape, generator = SHAPE if device.is_gpu else (2, *SHAPE[1:]), torch.Generator().manual_seed(0)
    owners = shape[0], shape[2]
    x, positions, *grads = (
        torch.randn(sizes, generator=generator).to(device.location)
        for sizes in (shape, owners, shape, (*owners, CLASSES), (*owners, 4))
    )

    def both(operator: Callable[..., Any], dtype: torch.dtype = torch.float32) -> Work:
        def work() -> tuple[torch.Tensor, ...]:
            inputs = [given.detach().to(dtype).requires_grad_() for given in (x, positions)]
            results = operator(*inputs, SCALE, CLASSES)
            return *results, *torch.autograd.grad(results, inputs, [g.to(dtype) for g in grads])

        return work

    plain, copy = torch_slices.detect_slices, torch.empty_like(x)
    works = {"ours": both(detect_slices), "plain PyTorch": both(plain)}
    pairs = zip(works["ours"](), both(plain, torch.float64)(), strict=True)
    error = max(checked_error("slice", a.detach(), b.detach(), 1e-4) for a, b in pairs)
    if device.is_gpu:
        works["torch.compile"] = both(torch.compile(plain, dynamic=False))
    alone = {
        "forward": lambda: detect_slices(x, positions, SCALE, CLASSES),
        "a copy of x": lambda: copy.copy_(x),
    }
    times = race(device, {}, works | alone)
    peaks = {name: peak_bytes(device, work) for name, work in works.items()}
    times["backward"] = times["ours"] - times["forward"]

    def line(case: str, ours: str, peer: str, passes: int) -> dict[str, Any]:
        """A copy passes over x twice, the forward pass twice, and the backward pass three times."""
        share = passes / times[ours] / (2 / times["a copy of x"])
        memory = {"peak_bytes": peaks.get(ours), "peer_peak_bytes": peaks.get(peer)}
        return row(case, times[ours], peer, times[peer], error, **memory, share_of_copy=share)

    rows = [line("forward-backward", "ours", "plain PyTorch", 5)]
    if device.is_gpu:
        rows.append(line("forward-backward-compiled", "ours", "torch.compile", 5))
    rows += [
        line(f"{name}/copy", name, "a copy of x", n)
        for name, n in (("forward", 2), ("backward", 3))
    ]
    return device.name, rows
