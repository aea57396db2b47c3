"""Each algorithm beside cuDNN in float32: on both networks' layers, and on the whole of VGG16."""

from typing import Any

import torch
from torch import nn

from ...nn_ptx import convert
from ...nn_ptx.bridge.swapping import Conv2d, geometry_of
from ...ptx_kernels.conv.algorithms import FAST_PATH, GUESS, able
from ...runtime import Device
from ..harness.racing import checked_error, open_beside_torch, race, torch_at_its_best
from ..peers.torch_networks import resnet18, vgg16
from .resnet import TOLERANCES, against_the_better, images, in_both_layouts, in_float64

SPLIT = f"{FAST_PATH} (split)"


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device, rows = open_beside_torch(device_name), []
    x = images(device, 1, 224 if device.is_gpu else 32)
    networks = {"resnet18": resnet18(), "vgg16": vgg16(1 if device.is_gpu else 8)}
    with torch_at_its_best():
        for network, model in networks.items():
            for name, (layer, given) in _distinct_layers(model.to(x.device), x).items():
                names = able(geometry_of(layer, given.shape), "fp32")
                ours = {algorithm: Conv2d(layer, algorithm, None) for algorithm in names}
                if device.is_gpu:
                    ours[SPLIT] = Conv2d(layer, GUESS, "split")
                rows += _compare(device, f"{network}-{name}", layer, given, ours)
        model, first = networks["vgg16"], networks["vgg16"].get_submodule("features.0")
        names = [*able(geometry_of(first), "fp32"), GUESS]
        rows += _compare(device, "vgg16", model, x, {name: convert(model, name) for name in names})
    return device.name, rows


def _distinct_layers(model: nn.Module, x: torch.Tensor) -> dict[str, tuple[Any, torch.Tensor]]:
    """Named as channels x side, filters, and taps with any stride."""
    found = {}

    def note(layer: Any, given: tuple[torch.Tensor]) -> None:
        _, channels, side, _ = given[0].shape
        kernel = f"k{layer.kernel_size[0]}" + f"s{layer.stride[0]}" * (layer.stride[0] > 1)
        found[f"{channels}x{side}-{layer.out_channels}-{kernel}"] = layer, given[0].clone()

    hooks = [x.register_forward_pre_hook(note) for x in model.modules() if isinstance(x, nn.Conv2d)]
    model(x)
    for hook in hooks:
        hook.remove()
    return found


def _compare(
    device: Device, case: str, model: nn.Module, x: torch.Tensor, ours: dict[str, Any]
) -> list[dict[str, Any]]:
    exact, last = in_float64(model, x), x.contiguous(memory_format=torch.channels_last)
    works = {name: lambda m=m, x=last if name == SPLIT else x: m(x) for name, m in ours.items()}
    errors = {
        name: checked_error(f"{case}/{name}", work(), exact, TOLERANCES["fp32"])
        for name, work in works.items()
    }
    times = race(device, {}, works | in_both_layouts(model, x), most=10)
    return [against_the_better(device, f"{case}/{x}", times, x, errors[x]) for x in works]
