"""The network on a device, and its pass over a batch."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...files import FileError
from ...ptx_kernels.conv import ALGORITHMS, Convolution, Geometry, add_convolution
from ...ptx_kernels.conv.algorithms import FAST_PATH, GUESS, ORDINARY, Choice, known_name, why_not
from ...ptx_kernels.gemm.pack import packed
from ...ptx_kernels.launching import DOUBLE, HALF, SINGLE, Launches, has_mma, shared_device
from ...ptx_kernels.maps import Ending, Maps
from ...ptx_kernels.maps.channels import Norm, add_fold
from ...ptx_kernels.maps.layouts import new_maps
from ...ptx_kernels.maps.pooling import Pooling, add_pooling
from ...runtime import Device, DeviceArray
from ..weights import load_weights
from .weights import (
    BLOCKS,
    CONVS,
    NORM_PARTS,
    STEM,
    checked_weights,
    is_quantised,
    pretrained_path,
    quantised,
)

PRECISIONS = ("fp64", "fp32", "split", "tf32", "fp16", "int8")
_IMAGES_AT_ONCE, _PASSES_KEPT = 64, 4


class _Layer(NamedTuple):
    weight: Maps
    scale: DeviceArray | None
    shift: DeviceArray
    stride: int


class Step(NamedTuple):
    """One layer of the network, with its launches."""

    name: str
    algorithm: str
    launches: Launches
    out: Maps  # valid until a later step reuses its memory


class ResNet18:
    """ResNet-18 with batch norm fused in. `state` has timm's or torchvision's names.

    By default the precision is `split` on a GPU with tensor cores, and `fp32` elsewhere. `int8`
    keeps the weights as bytes with a scale for each filter, and computes in that default. Layers
    that `algorithm` cannot take run as implicit GEMM.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        device: str | Device = "auto",
        precision: str | None = None,
        algorithm: str | Choice | None = None,
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise ValueError(f"unknown precision {precision!r}: use {', '.join(PRECISIONS)}")
        arrays, self.device = checked_weights(state), shared_device(device)
        usual = GUESS if self.device.is_gpu else "implicit precomp gemm"
        self.algorithm = (
            algorithm if isinstance(algorithm, Choice) else Choice(known_name(algorithm or usual))
        )
        able = self.algorithm.name == GUESS or "split" in ALGORITHMS[self.algorithm.name].precisions
        default = "split" if self.device.is_gpu and has_mma(self.device) and able else "fp32"
        self.precision = precision or default
        self.arithmetic = default if precision == "int8" else self.precision
        if algorithm and not able and self.arithmetic not in ORDINARY:
            raise ValueError(
                f"{self.algorithm.name} runs only in fp32 and fp64, not in {precision}"
            )
        self.dtype = {"fp64": DOUBLE, "fp16": HALF}.get(self.arithmetic, SINGLE)
        self.channels_last = self.arithmetic not in ORDINARY
        self.classes = len(arrays["fc.bias"])
        self.layers = {
            "fc": self._layer(arrays["fc.weight"][..., None, None], arrays["fc.bias"], [], 1)
        }
        for conv in CONVS:
            norm = [arrays[f"{conv.norm}.{part}"] for part in NORM_PARTS]
            self.layers[conv.name] = self._layer(
                arrays[f"{conv.name}.weight"], None, norm, conv.stride
            )
        self._passes: dict[tuple[int, ...], Pass] = {}
        self._lock = threading.Lock()

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | None = None, *arguments: Any, **options: Any
    ) -> "ResNet18":
        """Without a path, it downloads the weights of timm/resnet18.a1_in1k."""
        return cls(read_weights(path), *arguments, **options)

    def _layer(self, weight: np.ndarray, bias: Any, norm: list[np.ndarray], stride: int) -> _Layer:
        device, step = self.device, None
        if self.precision == "int8" and is_quantised(weight):
            weight, step = quantised(weight)
        else:
            weight = weight.astype(self.dtype)
        stored = device.to_device(weight.transpose(0, 2, 3, 1) if self.channels_last else weight)
        dtype = np.promote_types(self.dtype, SINGLE)
        if norm:
            launches = Launches()
            mean, variance, gamma, beta = (device.to_device(x) for x in norm)
            scale, shift = add_fold(launches, Norm(mean, variance, gamma, beta), dtype)
            launches()
            if step is not None:
                scale.write(scale.numpy() * step)
        else:
            scale, shift = (
                None if x is None else device.to_device(x.astype(dtype)) for x in (step, bias)
            )
            assert shift is not None
        return _Layer(Maps(stored, self.channels_last), scale, shift, stride)

    @property
    def weight_bytes(self) -> int:
        arrays = (
            x
            for layer in self.layers.values()
            for x in (layer.weight.array, layer.scale, layer.shift)
        )
        return sum(x.nbytes for x in arrays if x is not None)

    def prepare(self, shape: tuple[int, ...]) -> "Pass":
        """The pass for inputs of this shape. The last few are kept."""
        found = self._passes.pop(shape, None)
        if found is None and len(self._passes) == _PASSES_KEPT:
            del self._passes[next(iter(self._passes))]
        self._passes[shape] = found or Pass(self, shape)
        return self._passes[shape]

    def __call__(self, images: Any) -> np.ndarray:
        """The logits of normalised images of shape (n, 3, height, width)."""
        images = np.asarray(images.detach().cpu() if hasattr(images, "detach") else images)
        if images.ndim != 4 or images.shape[1] != 3 or images.dtype.kind != "f":
            raise ValueError(
                f"the input must be floats of shape (n, 3, height, width), "
                f"not {images.dtype} of shape {images.shape}"
            )
        logits = np.empty((len(images), self.classes), np.promote_types(self.dtype, SINGLE))
        with self._lock:
            for start in range(0, len(images), _IMAGES_AT_ONCE):
                part = images[start : start + _IMAGES_AT_ONCE]
                prepared = self.prepare(part.shape)
                prepared.x.write(part)
                prepared.replay()
                logits[start : start + len(part)] = prepared.logits.numpy()
        return logits


def read_weights(path: str | os.PathLike[str] | None) -> dict[str, np.ndarray]:
    """A ResNet's weights from a file."""
    path = pretrained_path() if path is None else Path(path).expanduser()
    state = load_weights(path)
    try:
        return checked_weights(state)
    except ValueError as error:
        raise FileError(f"{path}: {error}") from None


class Pass:
    """A prepared forward pass from `x` to `logits`. On a GPU, `replay` is one CUDA graph."""

    def __init__(self, network: ResNet18, shape: tuple[int, ...]) -> None:
        self._network, self.launches, self.steps = network, Launches(), []
        self.x = network.device.zeros(shape, network.dtype)
        x = self._conv(STEM.name, Maps(self.x), relu=True)
        x = self._pool("maxpool", Pooling.sliding(True, 3, 2, 1, 1), x)
        for first, second, shortcut in BLOCKS:
            inner = self._conv(first.name, x, relu=True)
            skipped = self._conv(shortcut.name, x) if shortcut else x
            out = self._conv(second.name, inner, skipped, relu=True)
            for used in (x, inner, skipped):
                self.launches.release(used.array)
            x = out
        x = self._conv("fc", self._pool("avgpool", Pooling.to_size(False, 1), x))
        self.logits = x.array.reshape(shape[0], network.classes)
        self.replay: Callable[[], None] = network.device.graph(self.launches)
        self.nbytes = self.x.nbytes + self.launches.nbytes
        del self._network  # It holds this pass, and a cycle would keep the memory from being freed.

    def _conv(self, name: str, x: Maps, residual: Maps | None = None, relu: bool = False) -> Maps:
        network, launches, first = self._network, self.launches, len(self.launches)
        weight, scale, shift, stride = network.layers[name]
        geometry = Geometry.of(x.shape, weight.shape, stride, weight.shape[2] // 2)
        dtype = np.promote_types(network.dtype, SINGLE) if name == "fc" else network.dtype
        out = new_maps(
            launches, network.device, geometry.result_shape, dtype, network.channels_last
        )
        choice = network.algorithm
        if choice.name != GUESS and why_not(choice.name, geometry, network.arithmetic):
            choice = Choice(FAST_PATH)
        with launches.scratch():
            if weight.array.dtype == np.int8:
                floats = packed(launches, weight.array.reshape(1, weight.shape[0], -1), "f32")
                weight = Maps(floats.reshape(weight.array.shape), weight.channels_last)
            ending = Ending(scale, shift, residual, relu)
            conv = Convolution(geometry, x, weight, out, network.arithmetic, ending)
            choice = add_convolution(launches, conv, choice)
        self.steps.append(Step(name, str(choice), launches.since(first), out))
        return out

    def _pool(self, name: str, pooling: Pooling, x: Maps) -> Maps:
        launches, first, shape = self.launches, len(self.launches), pooling.result_shape(x.shape)
        out = new_maps(launches, x.array.device, shape, x.array.dtype, x.channels_last)
        add_pooling(launches, pooling, x, out)
        launches.release(x.array)
        self.steps.append(Step(name, "pool", launches.since(first), out))
        return out
