"""PyTorch as the host of an executable: its memory, its streams and the functions that it calls."""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch._C._dynamo import guards

from ....compiler.executable.executable import Array, CallResult
from ....compiler.graph.nodes import Symbol
from ....compiler.graph.types import Type
from ....ptx_kernels.conv.algorithms import has_added_algorithms
from ..operations import DTYPES
from .capturing import capturing

Tensor = torch.Tensor
view_of = guards._reinterpret_tensor  # pyright: ignore[reportAttributeAccessIssue]
HAND_WRITTEN = "ptxgym.conv2d.default"
# The accuracy check sets it, since its eager side draws each operator's seed by itself.
draws_one_by_one = contextvars.ContextVar("whether each seed is a draw of its own", default=False)
_MOST_KEPT_BYTES = 64 << 20
_NAMED = torch.dtype | torch.layout | torch.memory_format


def stream_getter(device: str) -> Callable[[], int]:
    if device == "cpu":
        return int
    return functools.partial(torch._C._cuda_getCurrentRawStream, torch.device(device).index)  # pyright: ignore[reportAttributeAccessIssue]


def materialised(x: Tensor) -> Tensor:
    """Autograd hands on tensors that are negated or conjugated only in name, or have no memory."""
    return x.clone() if x.is_neg() or x.is_conj() or x._is_zerotensor() else x


def _lstm_layer(*arguments: Any) -> Any:
    """oneDNN fills the workspace for the backward pass only while gradients are enabled."""
    with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():
        return torch.ops.aten.mkldnn_rnn_layer(*arguments)


def _seeds(device: torch.device, count: int = 1) -> Any:
    """Returns one seed, or a sequence of several, each aligned to 16 bytes."""
    draw = functools.partial(torch.randint, -(2**63), 2**63 - 1, device=device)
    if count == 1:
        return draw(())
    if draws_one_by_one.get():
        return [draw(()) for _ in range(count)]
    return draw((count, 2))[:, 0].unbind()


# By name. Any other call is to one of PyTorch's operators.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "aten.mkldnn_rnn_layer.default": _lstm_layer,
    "moved": torch.ops.aten._to_copy,
    # A copy from the host would wait for the card.
    "filled": lambda x, device: torch.full((), x.item(), dtype=x.dtype, device=device),
    "unchanged": lambda tensor: tensor,
    "seed": _seeds,
}


def as_data(value: Any) -> Any:
    """Converts an argument that is neither a tensor nor a list to data that JSON can hold."""
    if isinstance(value, _NAMED):
        return Symbol("torch", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return Symbol("device", str(value))
    if isinstance(value, complex):
        return Symbol("complex", repr(value))
    if value is None or isinstance(value, int | float | str):
        return value
    raise NotImplementedError(f"an argument of {type(value).__name__} cannot be handed to PyTorch")


class _Lender:
    """All programs share one small arena on a card. A large one comes from PyTorch each time."""

    _kept: ClassVar[dict[str, tuple[int, Tensor]]] = {}  # by device, with the stream that it is on

    def __init__(self, arena: Array, allocate: Callable[[], Tensor]) -> None:
        self._device, self._bytes, self._allocate = arena.device, arena.nbytes, allocate
        self._is_small = arena.device != "cpu" and arena.nbytes <= _MOST_KEPT_BYTES

    def take(self, stream: int) -> Tensor:
        if self._is_small and not torch.cuda.is_current_stream_capturing():
            own, arena = self._kept.pop(self._device, (None, None))
            if arena is not None and own == stream and arena.nbytes >= self._bytes:
                return arena
        return self._allocate()

    def give_back(self, stream: int, arena: Tensor) -> None:
        if self._is_small and not torch.cuda.is_current_stream_capturing():
            self._kept[self._device] = stream, arena


class TorchHost:
    address = staticmethod(Tensor.data_ptr)
    view = staticmethod(view_of)
    stream_getter = staticmethod(stream_getter)

    def __init__(self, replays: bool = False) -> None:
        self._replays = replays

    @staticmethod
    def tracked_view(x: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
        """It shares only the tensor's version counter, so autograd refuses it after a write."""
        return x.as_strided(shape, strides, x.storage_offset() + offset).detach()

    def allocator(self, array: Array) -> Callable[..., Tensor]:
        """PyTorch's fast allocator knows only the current card, so it is used with just one."""
        dtype = DTYPES[Type[array.type]]
        layout = () if array.source else (array.shape, array.strides)
        if array.device == "cpu" or torch.cuda.device_count() > 1:
            return functools.partial(torch.empty_strided, *layout, dtype=dtype, device=array.device)
        quick = guards._empty_strided_cuda  # pyright: ignore[reportAttributeAccessIssue]
        if layout:
            return functools.partial(quick, *layout, dtype)
        return lambda shape, strides: quick(shape, strides, dtype)

    def is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def arena_lender(self, arena: Array) -> _Lender:
        return _Lender(arena, self.allocator(arena))

    def function(self, name: str) -> Callable[..., Any]:
        function = FUNCTIONS.get(name) or operator.attrgetter(name)(torch.ops)
        is_captured = self._replays and name == HAND_WRITTEN and not has_added_algorithms()
        return capturing(function) if is_captured else function

    def value_of(self, symbol: Symbol) -> Any:
        makers = {"torch": vars(torch).get, "device": torch.device, "complex": complex}
        return makers[symbol.kind](symbol.name)

    def conformed(self, tensor: Any, array: Array, result: CallResult) -> Any:
        """PyTorch's real result may lie otherwise than its fake one did.

        One that is only handed on, such as an RNN's workspace, may have any size, or be missing.
        """
        dtype = self.value_of(result.type)
        if tensor is None or (tensor.shape, tensor.dtype) != (array.shape, dtype):
            if not result.is_indexed:
                return tensor
            given = tensor if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise RuntimeError(f"PyTorch announced {dtype} {list(array.shape)}, and gave {given}")
        tensor = materialised(tensor)
        if tensor.stride() == array.strides and not tensor.data_ptr() % 16:
            return tensor
        return tensor.new_empty_strided(array.shape, array.strides).copy_(tensor)
