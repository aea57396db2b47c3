"""Whole networks against cuDNN, with batch norm folded, in a CUDA graph, in the better layout."""

import copy
from typing import Any

import torch
from torch import nn

from ...nn_ptx import ResNet18, convert
from ...runtime import Device
from ...runtime.timing import Work
from ..harness.racing import checked_error, open_beside_torch, poison, race, torch_at_its_best
from ..harness.results import row
from ..peers.torch_networks import folded, resnet18, vgg16

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}
_CASES = [("fp32", 1), ("fp32", 32), ("fp16", 1), ("fp16", 32), ("tf32", 1), ("tf32", 32)]


def images(device: Device, batch: int, side: int = 224) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn((batch, 3, side, side), generator=generator).to(device.location)


def in_float64(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        return copy.deepcopy(model).double()(x.double())


def in_both_layouts(model: nn.Module, x: torch.Tensor) -> dict[str, Work]:
    def work(layout: Any) -> Work:
        moved: Any = folded(model)
        moved = moved.to(dtype=x.dtype, memory_format=layout)
        given = x.contiguous(memory_format=layout)
        return lambda: moved(given)

    return {"NCHW": work(torch.contiguous_format), "NHWC": work(torch.channels_last)}


def against_the_better(
    device: Device, case: str, times: dict[str, float], ours: str, error: float, **more: Any
) -> dict[str, Any]:
    layout = min("NCHW", "NHWC", key=times.__getitem__)
    peer = f"{'cuDNN' if device.is_gpu else 'PyTorch'}, {layout}"
    return row(case, times[ours], peer, times[layout], error, **more)


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device, rows = open_beside_torch(device_name), []
    model = resnet18().to(device.location)
    for precision, batch in _CASES if device.is_gpu else _CASES[:1]:
        with torch_at_its_best(tf32=precision == "tf32"):
            rows.append(_resnet(device, model, precision, batch))
    if device.is_gpu:
        with torch_at_its_best():
            rows.append(_vgg(device))
    return device.name, rows


def _resnet(device: Device, model: nn.Module, precision: str, batch: int) -> dict[str, Any]:
    x, case = images(device, batch), f"resnet18-{precision}-{batch}"
    network = ResNet18(model.state_dict(), device, None if precision == "fp32" else precision)
    ours = network.prepare(tuple(x.shape))
    ours.x.write(x.cpu().numpy())
    poison(ours.logits)
    ours.replay()
    error = checked_error(case, ours.logits, in_float64(model, x), TOLERANCES[precision])
    peers = in_both_layouts(model, x.half() if precision == "fp16" else x)
    return against_the_better(
        device, case, race(device, {"ours": ours.launches}, peers), "ours", error
    )


def _vgg(device: Device) -> dict[str, Any]:
    model, x, case = vgg16().to(device.location), images(device, 1), "vgg16-fp32-1"
    ours = convert(model, precision="split")
    error = checked_error(case, ours(x), in_float64(model, x), TOLERANCES["fp32"])
    times = race(device, {}, {"ours": lambda: ours(x)} | in_both_layouts(model, x))
    return against_the_better(device, case, times, "ours", error)
