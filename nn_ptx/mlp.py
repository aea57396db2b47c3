"""A multilayer perceptron whose weights live on a device."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..ptx_kernels.mlp import Forward, Shape
from ..runtime import Device, DeviceArray, open_device
from .weights import load_weights, save_weights

_GAINS = {"pytorch": 1, "he": 6**0.5}


def _in_order(state: Mapping[str, Any]) -> list[np.ndarray]:
    """Each layer's weight and then its bias."""
    left = {re.sub(r"^((module|_orig_mod)\.)+", "", name): x for name, x in state.items()}
    arrays: list[np.ndarray] = []
    while left or not arrays:
        names = [f"fc{len(arrays) // 2 + 1}.{part}" for part in ("weight", "bias")]
        if missing := [name for name in names if name not in left]:
            raise ValueError(
                f"the weights lack {missing[0]}; left over: {', '.join(left) or 'nothing'}"
            )
        weight, bias = (np.asarray(left.pop(name), np.float32) for name in names)
        chains = weight.ndim == 2 and (not arrays or weight.shape[1] == len(arrays[-1]))
        if not chains or bias.shape != weight.shape[:1]:
            raise ValueError(f"{names[0]} {weight.shape} and its bias {bias.shape} do not chain")
        arrays += [weight, bias]
    return arrays


class MLP:
    """Linear layers with ReLU between them. `state` holds `fc1.weight`, `fc1.bias` and so on."""

    def __init__(self, state: Mapping[str, Any], device: str | Device = "auto") -> None:
        arrays = _in_order(state)
        self.shape = Shape((arrays[0].shape[1], *map(len, arrays[1::2])))
        self.device = open_device(device)
        self.parameters = self.device.to_device(np.concatenate([x.ravel() for x in arrays]))
        self._forward: dict[bool, Forward] = {}

    @classmethod
    def random(
        cls,
        widths: Sequence[int],
        seed: int = 0,
        device: str | Device = "auto",
        init: str = "pytorch",
    ) -> "MLP":
        """Uniform weights, as in PyTorch's `Linear`, or with He's variance of 2 / inputs."""
        if init not in _GAINS:
            raise ValueError(f"unknown init {init!r}: use {' or '.join(_GAINS)}")
        rng, state = np.random.default_rng(seed), {}
        for number, (inputs, outputs) in enumerate(Shape(tuple(widths)).layers, 1):
            state[f"fc{number}.weight"] = (
                rng.uniform(-1, 1, (outputs, inputs)) * _GAINS[init] / inputs**0.5
            )
            state[f"fc{number}.bias"] = rng.uniform(-1, 1, outputs) / inputs**0.5
        return cls(state, device)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | Device = "auto") -> "MLP":
        return cls(load_weights(Path(path)), device)

    def save(self, path: str | os.PathLike[str]) -> None:
        save_weights(Path(path), self.state_dict())

    def state_dict(self) -> dict[str, np.ndarray]:
        rest, state = self.parameters.numpy(), {}
        for number, (inputs, outputs) in enumerate(self.shape.layers, 1):
            weight, bias, rest = np.split(rest, [inputs * outputs, (inputs + 1) * outputs])
            state |= {
                f"fc{number}.weight": weight.reshape(outputs, inputs),
                f"fc{number}.bias": bias,
            }
        return state

    def predict_proba(self, x: Any) -> np.ndarray:
        """The softmax of the outputs, for floats of shape (n, inputs), used as given."""
        return self._run(self.device.to_device(np.asarray(x, np.float32)), pixels=False)

    def classify_pixels(self, images: np.ndarray | DeviceArray) -> np.ndarray:
        """The class of each row of uint8 pixels, which are divided by 255 as in training."""
        if images.dtype != np.uint8:
            raise ValueError(f"pixels must be uint8, not {images.dtype}")
        return self._run(self.device.to_device(images), pixels=True).argmax(1)

    def _run(self, samples: DeviceArray, pixels: bool) -> np.ndarray:
        if samples.shape[1:] != self.shape.widths[:1]:
            raise ValueError(
                f"the input has shape {samples.shape}, not (n, {self.shape.widths[0]})"
            )
        if pixels not in self._forward:
            self._forward[pixels] = Forward(self.device, self.shape, pixels, softmax=not pixels)
        return self._forward[pixels](self.parameters, samples).numpy()
