"""Runs of eager PyTorch that results are compared with: in float64, in TF32, and with noise."""

import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from .. import settings
from ..trees import copies, flattened, is_plain, tensors_in, whole_storage

# For each operator that may multiply in tf32, its flag and the positions of its factors.
_FACTORS = {"convolution": ("conv", 0, 1), "convolution_backward": ("conv", 0, 1, 2)}
_FACTORS |= dict.fromkeys(("mm", "bmm"), ("matmul", 0, 1))
_FACTORS |= dict.fromkeys(("addmm", "baddbmm"), ("matmul", 1, 2))
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_SUMS = re.compile("sum|mean|mm|conv|norm|softmax|attention|var|std")  # in operators' names
# Eager adds 1 to an erf or a tanh, so in the tail its error is a last bit of its first argument.
_CANCELLING = ("gelu", "gelu_backward")
PIECE = 1 << 24  # elements that are changed or compared at once, which bounds the memory for that
_MOST_SCORES = 1 << 26


class _InFloat64(TorchDispatchMode):
    """A narrow tensor's storage gets one wide twin, so that what is written to it stays."""

    def __init__(self) -> None:
        super().__init__()
        self._twins = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]()

    def wide(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return torch.float64 if x in _NARROW else x
        if not isinstance(x, Tensor) or x.dtype not in _NARROW:
            return x
        if not is_plain(x):
            return x.double()
        if (storage := x.untyped_storage()) not in self._twins:
            self._twins[storage] = whole_storage(x.detach()).double()
        return self._twins[storage].as_strided(x.shape, x.stride(), x.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self.wide, (args, kwargs or {}))
        return func(*args, **kwargs)


class _AttentionInPieces(TorchFunctionMode):
    """In float64 PyTorch stores every score, so the samples and the heads take turns."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.scaled_dot_product_attention or len(args) != 3:
            return func(*args, **kwargs)
        is_usual = all(x.ndim == 4 and not x.is_nested for x in args)
        if not is_usual or kwargs.get("dropout_p") or _is_small(*args[:2]):
            return func(*args, **kwargs)
        return _attention(*args, **kwargs)


def _is_small(query: Tensor, key: Tensor) -> bool:
    """Grouped keys are repeated for each head, which counts too."""
    batch, heads, length, width = query.shape
    return batch * heads * (length + width) * key.shape[2] <= _MOST_SCORES


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **more: Any
) -> Tensor:
    batch, heads, *_ = query.shape
    given = query, key, value, attn_mask
    if batch * heads == 1 or _is_small(query, key):
        whole = functools.partial(functional.scaled_dot_product_attention, **more)
        return checkpoint(whole, *given, use_reentrant=False, preserve_rng_state=False)
    axis = -4 if batch > 1 else -3

    def part(x: Any, number: int) -> Any:
        if x is None or x.ndim < -axis:
            return x
        return x.narrow(axis, number * x.shape[axis] // query.shape[axis], 1)

    parts = ([part(x, number) for x in given] for number in range(query.shape[axis]))
    return torch.cat([_attention(*each, **more) for each in parts], axis)


def in_float64(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """With every operation in float64, whatever types the function names. None if it cannot."""
    mode = _InFloat64()
    (function, inputs) = copies((function, inputs))
    try:
        # Some layers compare types before they are dispatched.
        for x in {id(x): x for x in tensors_in((function, inputs)).values()}.values():
            x.data = mode.wide(x).detach()
        with mode, _AttentionInPieces():
            results = function(*inputs)
        return tree_map_only(Tensor, mode.wide, results)
    except RuntimeError:
        return None


class AsFlagsAllow(TorchDispatchMode):
    """Eager PyTorch, in tf32 wherever its flags allow that. By itself it may or may not use it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        flag, *positions = _FACTORS.get(func.overloadpacket.__name__, [""])
        if flag and args[0].is_cuda and args[0].dtype is torch.float32:
            if settings.current().allows_tf32(flag):
                args = [_in_tf32(x) if n in positions else x for n, x in enumerate(args)]
        return func(*args, **kwargs or {})


def _in_tf32(x: Tensor) -> Tensor:
    rounded = (x.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(x.dtype)
    return torch.where(x.isnan(), x, rounded, out=rounded)


def least_noise(dtype: torch.dtype) -> float:
    """Relative. In float64, where no wider run shows eager's error, it is several last bits."""
    return max(torch.finfo(dtype).eps, 1e-14)


class Noise(TorchDispatchMode):
    """Moves the results of sums by up to a last bit, as another order of adding would."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seeds = itertools.count(seed << 24)

    def perturb(self, tensors: Iterable[Any]) -> None:
        """Whole numbers stay, since they may be counts, labels or masks."""
        distinct = {id(tensor): tensor for tensor in tensors if is_plain(tensor)}.values()
        for x in (x for x in distinct if x.dtype in (*_NARROW, torch.float64)):
            generator = torch.Generator(x.device).manual_seed(next(self._seeds))
            for piece in flattened(x).split(PIECE):
                noise = torch.empty_like(piece).uniform_(-1, 1, generator=generator)
                moved = piece + piece * noise * least_noise(x.dtype)
                piece.copy_(moved.where((piece != piece.round()) & moved.isfinite(), piece))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **kwargs or {})
        if _SUMS.search(name := func.overloadpacket.__name__):
            self.perturb(tree_leaves(results))
        elif name in _CANCELLING and results.dtype is torch.float64:
            results += args[0].nan_to_num(0, 0, 0) * torch.finfo(torch.float64).eps
        return results
