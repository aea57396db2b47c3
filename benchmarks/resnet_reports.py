"""ResNet-18 up close: each layer against PyTorch, each layer's time, and int8 against float32."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..nn_ptx import ResNet18
from ..nn_ptx.resnet.weights import BLOCKS, NORM_PARTS, STEM, Conv, is_quantised, quantised
from .harness.racing import race, relative_error

TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "split": 1e-4, "tf32": 2e-2, "fp16": 2e-2, "int8": 1e-4}


def _in_torch(state: Mapping[str, np.ndarray], x: torch.Tensor) -> Iterator[torch.Tensor]:
    """The result of each of a pass's steps, in float64."""
    weights = {name: torch.tensor(values).double() for name, values in state.items()}

    def layer(conv: Conv, x: torch.Tensor) -> torch.Tensor:
        x = functional.conv2d(
            x, weights[f"{conv.name}.weight"], None, conv.stride, conv.shape[2] // 2
        )
        mean, variance, gamma, beta = (weights[f"{conv.norm}.{part}"] for part in NORM_PARTS)
        return functional.batch_norm(x, mean, variance, gamma, beta)

    yield (x := layer(STEM, x).relu())
    yield (x := functional.max_pool2d(x, 3, 2, 1))
    for first, second, shortcut in BLOCKS:
        yield (inner := layer(first, x).relu())
        if shortcut:
            yield (x := layer(shortcut, x))
        yield (x := (layer(second, inner) + x).relu())
    yield (x := x.mean((2, 3)))
    yield functional.linear(x, weights["fc.weight"], weights["fc.bias"])


def validate(
    network: ResNet18, state: Mapping[str, np.ndarray], x: np.ndarray
) -> list[dict[str, Any]]:
    """Errors carry over from layer to layer, as they do in a real pass.

    For int8, PyTorch gets the same rounded weights. `quantisation` tells what the rounding costs.
    """
    if network.precision == "int8":
        rounded = {
            name: quantised(weight) for name, weight in state.items() if is_quantised(weight)
        }
        state = {**state, **{name: (whole.T * steps).T for name, (whole, steps) in rounded.items()}}
    prepared, rows = network.prepare(x.shape), []
    prepared.x.write(x)
    for step, exact in zip(prepared.steps, _in_torch(state, torch.tensor(x).double()), strict=True):
        step.launches()
        found = torch.tensor(step.out.array.numpy())
        error = relative_error(
            found.permute(0, 3, 1, 2) if step.out.channels_last else found, exact
        )
        rows.append(
            {"layer": step.name, "error": error, "right": error < TOLERANCES[network.precision]}
        )
    return rows


def profile(network: ResNet18, x: np.ndarray) -> list[dict[str, Any]]:
    """Each step is repeated on its own, so its weights are in the cache."""
    prepared = network.prepare(x.shape)
    prepared.x.write(x)
    prepared.replay()
    times = race(network.device, {step.name: step.launches for step in prepared.steps}, {})
    return [
        {"layer": x.name, "algorithm": x.algorithm, "seconds": times[x.name]}
        for x in prepared.steps
    ]


def quantisation(
    network: ResNet18, state: Mapping[str, np.ndarray], x: np.ndarray
) -> dict[str, Any]:
    whole = ResNet18(state, network.device)
    ours, theirs = network(x), whole(x)
    tops = (np.argsort(logits)[:, -5:].tolist() for logits in (ours, theirs))
    shared = [len({*a} & {*b}) / len(a) for a, b in zip(*tops, strict=True)]
    return {
        "weight_bytes": network.weight_bytes,
        "float32_weight_bytes": whole.weight_bytes,
        "same_top_class": float((ours.argmax(1) == theirs.argmax(1)).mean()),
        "shared_top_five": float(np.mean(shared)),
        "error": float(abs(ours - theirs).max() / abs(theirs).max()),
    }
