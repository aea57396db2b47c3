"""The model of a KernelBench file, at any sizes and on any weights."""

import functools
import inspect
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from ...runtime.comparison import LARGEST
from ..tasks.kernel_task import Sizes
from .source import Draw, Drawing, Source

_SCANS = torch.ops.aten.cumprod, torch.ops.aten.cumsum
_Key = tuple[tuple[str, int], ...]


class Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class Layout(NamedTuple):
    inputs: list[Array]  # those of `forward`, and then the parameters
    outputs: list[Array]
    draws: list[tuple[int, ...]]  # the shapes of the random numbers that `get_inputs` asks for
    products: int


def _described(name: str, tensor: torch.Tensor) -> Array:
    dtype = "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
    return Array(name.replace(".", "_"), tuple(tensor.shape), dtype)


class _Overflowing(TorchDispatchMode):
    """Turns each value beyond float32's range into NaN, which spreads to all that it goes into."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not func.is_view:
            is_lost = result.isfinite() & (result.abs() > LARGEST)
            if func.overloadpacket in _SCANS:  # Each result goes into the next.
                is_lost = is_lost.cummax(args[1]).values
            result.masked_fill_(is_lost, math.nan)
        return result


class Model:
    def __init__(self, text: str, name: str) -> None:
        self.text, self._name, self._source = text, name, Source(text, name)
        self.sizes = self._source.sizes
        self._lock = threading.RLock()  # A call puts its weights into a module that threads share.
        self._names = functools.cache(self._run)
        self._module = functools.cache(self._build)
        self._layout = functools.cache(self._lay_out)

    def __reduce__(self) -> Any:
        return Model, (self.text, self._name)

    def _key(self, sizes: Sizes) -> _Key:
        return tuple((name, sizes.get(name, own)) for name, own in self.sizes.items())

    def _run(self, key: _Key) -> dict[str, Any]:
        return self._source.run(dict(key))

    def _build(self, key: _Key, device: str) -> torch.nn.Module:
        names = self._names(key)
        with torch.device(device):
            module = names["Model"](*names["get_init_inputs"]())
        for layer in module.modules():
            if "Dropout" in type(layer).__name__:
                layer.eval()
            if getattr(layer, "track_running_stats", False) and layer.training:
                layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
        return module.requires_grad_(False)

    def _inputs(
        self, key: _Key, device: str, draw: Draw, generator: torch.Generator | None
    ) -> list[torch.Tensor]:
        with torch.device(device), Drawing(draw, generator):
            return [torch.as_tensor(x) for x in self._names(key)["get_inputs"]()]

    def _lay_out(self, key: _Key) -> Layout:
        module, draws = self._build(key, "meta"), []

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            draws.append(shape)
            return torch.empty(shape)

        inputs = self._inputs(key, "meta", draw, None)
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            outputs = tree_leaves(module(*inputs))
        named = [
            *zip(inspect.signature(module.forward).parameters, inputs, strict=False),
            *module.named_parameters(),
        ]
        results = [_described(f"out{n if outputs[1:] else ''}", x) for n, x in enumerate(outputs)]
        return Layout(
            [_described(*x) for x in named], results, draws, counter.get_total_flops() // 2
        )

    def layout(self, sizes: Sizes) -> Layout:
        """It raises whatever the model does at these sizes, and needs no memory for them."""
        return self._layout(self._key(sizes))

    def tensors_from(
        self, sizes: Sizes, draw: Draw, generator: torch.Generator
    ) -> list[torch.Tensor]:
        """The inputs, and random parameters that keep a layer's results near its inputs' size."""
        device = str(generator.device)
        tensors = self._inputs(self._key(sizes), device, draw, generator)
        for _, shape, _ in self.layout(sizes).inputs[len(tensors) :]:
            values = torch.randn(shape, generator=generator, device=device)
            is_matrix = sum(x > 1 for x in shape) > 1
            tensors.append(values / math.sqrt(math.prod(shape[1:])) if is_matrix else values)
        return tensors

    def arrays_from(self, sizes: Sizes, draws: Sequence[Any], seed: int) -> list[np.ndarray]:
        values = (torch.from_numpy(np.array(x, np.float32)) for x in draws)
        tensors = self.tensors_from(
            sizes, lambda _: next(values), torch.Generator().manual_seed(seed)
        )
        pairs = zip(tensors, self.layout(sizes).inputs, strict=True)
        return [np.array(x.numpy(), array.dtype, order="C") for x, array in pairs]

    def bound(self, sizes: Sizes, tensors: Sequence[torch.Tensor]) -> functools.partial[Any]:
        """The forward pass on these inputs and parameters, until the next call of this."""
        module = self._module(self._key(sizes), str(tensors[0].device))
        count = len(tensors) - len(parameters := list(module.parameters()))
        module.to(next((x.dtype for x in tensors if x.is_floating_point()), torch.float32))
        for parameter, tensor in zip(parameters, tensors[count:], strict=True):
            parameter.data = tensor
        return functools.partial(module, *tensors[:count])

    def on_tensors(self, sizes: Sizes, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self._lock, torch.no_grad(), torch.device(tensors[0].device):
            return tree_leaves(self.bound(sizes, tensors)())

    def on_arrays(self, sizes: Sizes, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """Integers may come as floats with some noise, as the comparison hands them on."""
        pairs = zip(arrays, self.layout(sizes).inputs, strict=True)
        copies = (
            np.array(x) if y.dtype == "float32" else np.array(np.rint(x), y.dtype) for x, y in pairs
        )
        return tuple(x.numpy() for x in self.on_tensors(sizes, list(map(torch.from_numpy, copies))))

    def after_overflow(self, sizes: Sizes, *arrays: np.ndarray) -> list[np.ndarray]:
        """Which results follow from a value that float32 cannot hold, or are such a value."""
        with _Overflowing():
            return list(map(np.isnan, self.on_arrays(sizes, *(x.astype(float) for x in arrays))))
