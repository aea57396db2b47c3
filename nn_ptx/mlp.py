"""A multilayer perceptron whose weights live on a device."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from ..files import FileError
from ..ptx_kernels.gemm import PRECISIONS
from ..ptx_kernels.launching import has_mma, shared_device
from ..ptx_kernels.mlp.inference import Inference
from ..ptx_kernels.mlp.readable import Forward
from ..ptx_kernels.mlp.shape import Shape
from ..runtime import Device, DeviceArray
from ..runtime.checks import check_choice
from .layer_names import layers_in_order
from .weights import load_weights, save_weights

_GAINS = {"pytorch": 1, "he": 6**0.5}
_FLOATS_AT_ONCE = 1 << 27  # of activations; a larger batch from the host goes in parts


class MLP:
    """Linear layers with ReLU between them. `state` holds `fc1.weight`, `fc1.bias` and so on.

    `precision` is that of inference. By default it is `split` on a GPU with tensor cores, which is
    as exact as float32, and `fp32` elsewhere.
    """

    def __init__(
        self, state: Mapping[str, Any], device: str | Device = "auto", precision: str | None = None
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise ValueError(f"unknown precision {precision!r}: use {', '.join(PRECISIONS)}")
        layers = layers_in_order(state)
        self.shape = Shape((layers[0].weight.shape[1], *(len(x.bias) for x in layers)))
        self.device = device = shared_device(device)
        self.precision = precision or ("split" if device.is_gpu and has_mma(device) else "fp32")
        arrays = [array.ravel() for layer in layers for array in (layer.weight, layer.bias)]
        self.parameters = device.to_device(np.concatenate(arrays))
        self._latest: tuple[object, Inference, Callable[[], None]] | None = None
        self._lock = threading.Lock()
        self._on_pixels: Forward | None = None

    @classmethod
    def random(
        cls,
        widths: Sequence[int],
        seed: int = 0,
        device: str | Device = "auto",
        init: str = "pytorch",
    ) -> "MLP":
        """Uniform weights, as in PyTorch's `Linear`, or with He's variance of 2 / inputs."""
        check_choice("init", init, _GAINS)
        rng, state = np.random.default_rng(seed), {}
        for number, (inputs, outputs) in enumerate(Shape(tuple(widths)).layers, 1):
            state[f"fc{number}.weight"] = (
                rng.uniform(-1, 1, (outputs, inputs)) * _GAINS[init] / inputs**0.5
            )
            state[f"fc{number}.bias"] = rng.uniform(-1, 1, outputs) / inputs**0.5
        return cls(state, device)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | Device = "auto",
        precision: str | None = None,
    ) -> "MLP":
        """Reads `.npz`, `.safetensors` or a PyTorch state dict."""
        state = load_weights(Path(path).expanduser())
        try:
            layers_in_order(state)
        except ValueError as error:
            raise FileError(f"{path}: {error}") from None
        return cls(state, device, precision)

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

    def inference(self, x: Any) -> Inference:
        """Launches that fill their `out` from float32 samples on the device, and copy nothing."""
        x = self.device.to_device(x)
        self._check(x.shape)
        if x.dtype != np.float32:
            raise ValueError(f"the input must be float32, not {x.dtype}")
        return Inference(self.shape, self.parameters, x, self.precision)

    def predict_proba(self, x: Any) -> np.ndarray:
        """The softmax of the outputs, for floats of shape (n, inputs), used as given."""
        is_tensor = hasattr(x, "detach")
        on_device = x.is_cuda if is_tensor else isinstance(x, DeviceArray)
        if on_device and "float32" in str(x.dtype):
            launches = self.inference(x)
            launches()
            return launches.out.numpy()
        x = np.asarray(cast(Any, x).detach().cpu().float() if is_tensor else x, np.float32)
        self._check(x.shape)
        rows = max(1, _FLOATS_AT_ONCE // self.shape.row_length)
        return np.concatenate([self._predict(x[i : i + rows]) for i in range(0, len(x) or 1, rows)])

    def _predict(self, x: np.ndarray) -> np.ndarray:
        """Batches tend to repeat their size, so the last one's arrays and graph are kept."""
        key = len(x), self.precision, self.parameters
        with self._lock:
            if self._latest is None or self._latest[0] != key:
                self._latest = None  # Its memory goes first.
                launches = self.inference(self.device.empty(x.shape))
                self._latest = key, launches, self.device.graph(launches)
            _, launches, replay = self._latest
            launches.x.write(x)
            replay()
            return launches.out.numpy()

    def classify_pixels(self, images: np.ndarray | DeviceArray) -> np.ndarray:
        """The class of each row of uint8 pixels, by the same forward pass as in training."""
        if images.dtype != np.uint8:
            raise ValueError(f"pixels must be uint8, not {images.dtype}")
        self._check(images.shape)
        self._on_pixels = self._on_pixels or Forward(self.device, self.shape)
        return self._on_pixels(self.parameters, self.device.to_device(images)).numpy().argmax(1)

    def _check(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != self.shape.widths[:1]:
            raise ValueError(f"the input has shape {shape}, not (n, {self.shape.widths[0]})")
