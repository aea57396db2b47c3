"""Whether results are right: no further from float64's than about twice eager PyTorch's are."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .operations.products import tf32_flags

Tensor = torch.Tensor
_PIECE = 1 << 26  # elements that are compared at once
# For each operator that may multiply in tf32, its flag and the positions of its factors.
_FACTORS = {"convolution": ("conv", 0, 1), "convolution_backward": ("conv", 0, 1, 2)}
_FACTORS |= dict.fromkeys(("mm", "bmm"), ("matmul", 0, 1))
_FACTORS |= dict.fromkeys(("addmm", "baddbmm"), ("matmul", 1, 2))
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


class WrongResultError(RuntimeError):
    """A compiled function disagrees with eager PyTorch."""


def flattened(x: Tensor) -> Tensor:
    """The memory from its first element to its last."""
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided([span * bool(x.numel())], [1])


def copies(inputs: Any) -> Any:
    """With the same strides, gaps and overlaps."""

    def copied(x: Tensor) -> Tensor:
        return flattened(x).clone().as_strided(x.shape, x.stride()).requires_grad_(x.requires_grad)

    return tree_map_only(Tensor, copied, inputs)


def _widened(x: Any) -> Any:
    if isinstance(x, torch.nn.Module):  # Some layers compare types before they are dispatched.
        return copy.deepcopy(x).double()
    if isinstance(x, Tensor):
        return x.double() if x.dtype in _NARROW else x
    return torch.float64 if isinstance(x, torch.dtype) and x in _NARROW else x


class _InFloat64(TorchDispatchMode):
    """A narrow tensor's storage gets one wide twin, so that what is written to it stays."""

    def __init__(self) -> None:
        super().__init__()
        self._twins = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]()

    def wide(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or x.dtype not in _NARROW or x.layout != torch.strided:
            return _widened(x)
        if (storage := x.untyped_storage()) not in self._twins:
            whole = x.detach().as_strided([storage.nbytes() // x.element_size()], [1], 0)
            self._twins[storage] = whole.double()
        return self._twins[storage].as_strided(x.shape, x.stride(), x.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self.wide, (args, kwargs or {}))
        return func(*args, **kwargs)


class AsFlagsAllow(TorchDispatchMode):
    """Eager PyTorch, in tf32 wherever its flags allow that. By itself it may or may not use it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        flag, *positions = _FACTORS.get(func.overloadpacket.__name__, [""])
        if tf32_flags().get(flag) and args[0].is_cuda and args[0].dtype is torch.float32:
            args = [_in_tf32(x) if n in positions else x for n, x in enumerate(args)]
        return func(*args, **kwargs or {})


def _in_tf32(x: Tensor) -> Tensor:
    rounded = (x.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(x.dtype)
    return torch.where(x.isnan(), x, rounded, out=rounded)


def in_float64(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """With every operation in float64, whatever types the function names. None if it cannot."""
    try:
        widened, wide = tree_map(_widened, (function, copies(inputs)))
        with _InFloat64() as mode:
            results = widened(*wide)
        return tree_map_only(Tensor, mode.wide, results)
    except RuntimeError:
        return None


def _distance(a: Tensor, b: Tensor) -> Tensor:
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.double() - b.double()).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(same, 0)


def _largest_finite(x: Tensor) -> float:
    return float(x.abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def _fault(ours: Any, eager: Any, exact: Any, atol: float) -> str:
    if not isinstance(eager, Tensor):
        return f"it is {ours!r}, and not {eager!r}" * (repr(ours) != repr(eager))
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return f"it is {ours.dtype} {list(ours.shape)}, and not {eager.dtype} {list(eager.shape)}"
    ours, eager = (
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        for x in (ours.detach(), eager.detach())
    )
    exact = exact.detach() if isinstance(exact, Tensor) and exact.shape == eager.shape else eager
    flat = (x.flatten().split(_PIECE) for x in (ours, eager, exact))
    pieces = list(zip(*flat, strict=True))
    if eager.dtype not in (*_NARROW, torch.float64):
        wrong = [(x != y) & (x != z) for x, y, z in pieces]
    else:
        # Eager may be exact by luck, and in float64 its own error cannot be seen.
        limits, scale = torch.finfo(eager.dtype), max(_largest_finite(y) for _, y, _ in pieces)
        luck = 4 * max(torch.finfo(torch.promote_types(eager.dtype, torch.float32)).eps, 1e-14)
        own = max(_largest_finite(_distance(y, z)) for _, y, z in pieces)
        allowed = 2 * own + luck * scale + atol + limits.tiny
        wrong = [
            torch.minimum(_distance(x, z), _distance(x, y))
            > allowed + limits.eps * y.double().abs().nan_to_num_(0, 0)
            for x, y, z in pieces
        ]
    if not (count := sum(int(x.count_nonzero()) for x in wrong)):
        return ""
    first = next(n * _PIECE + int(x.nonzero()[0]) for n, x in enumerate(wrong) if x.any())
    at = tuple(map(int, np.unravel_index(first, eager.shape)))
    share = f"{count:,} of {eager.numel():,} elements differ"
    return f"{share}: at {list(at)} it is {ours[at].item()}, and eager's is {eager[at].item()}"


def relative_error(result: Tensor, exact: Tensor) -> float:
    """The largest finite difference, over the largest finite value."""
    pieces = list(zip(*(x.flatten().split(_PIECE) for x in (result, exact)), strict=True))
    largest = max(_largest_finite(x) for _, x in pieces)
    return max(_largest_finite(_distance(*x)) for x in pieces) / (largest or 1)


def check(ours: Any, eager: Any, exact: Any, atol: float = 0) -> None:
    """Each is a tree of results, and `exact` may be None. Raises `WrongResultError`."""
    ours, eager = tree_leaves(ours), tree_leaves(eager)
    exact = eager if exact is None else tree_leaves(exact)
    for number, results in enumerate(zip(ours, eager, exact, strict=True)):
        if fault := _fault(*results, atol):
            raise WrongResultError(f"result {number} is wrong: {fault}")


def check_call(
    function: Callable[..., Any],
    compiled: Callable[..., Any],
    inputs: Sequence[Any],
    atol: float = 0,
) -> None:
    """Compares the results, and the inputs afterwards. It works on copies of the inputs."""

    def with_inputs(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: (function(*given), given)

    ours = with_inputs(compiled)(*copies(inputs))
    with AsFlagsAllow():
        eager = with_inputs(function)(*copies(inputs))
    check(ours, eager, in_float64(with_inputs(function), inputs), atol)


def verified(module: torch.fx.GraphModule, run: Any, inputs: Sequence[Any], atol: float) -> None:
    """Our random numbers are not PyTorch's, so a graph that draws any cannot be compared."""
    tags = (tag for node in module.graph.nodes for tag in getattr(node.target, "tags", ()))
    if torch.Tag.nondeterministic_seeded not in tags:
        check_call(module, lambda *given: run(list(given)), inputs, atol)
