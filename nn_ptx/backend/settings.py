"""PyTorch's global settings, as far as they change what it computes.

Dynamo guards only some, and none for a backward pass, so each call reads them, as eager does.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch import config
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_precision = torch._C._get_fp32_precision_getter  # pyright: ignore[reportAttributeAccessIssue]
_DRIVER_ALLOWS_TF32 = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # as cuBLAS and cuDNN read it
_LEAST_NORMAL = sys.float_info.min


class Settings(NamedTuple):
    """A plan holds only for the settings that it was made under."""

    matmul_precision: str
    conv_precision: str
    uses_cudnn: bool
    deterministic: bool
    fills_empty: bool
    default_dtype: torch.dtype
    flushes_denormals: bool  # on this thread, where it also changes how constants are folded

    def allows_tf32(self, operation: str) -> bool:
        """Says whether a "matmul" or a "conv" may use TF32. Without cuDNN, both are matmuls."""
        by_cudnn = operation == "conv" and self.uses_cudnn
        precision = self.conv_precision if by_cudnn else self.matmul_precision
        return precision == "tf32" and _DRIVER_ALLOWS_TF32


def current_values() -> tuple:
    """Returns the fields of `Settings` as a plain tuple, which is quicker to make in each call."""
    deterministic = torch._C._get_deterministic_algorithms()
    return (
        _precision("cuda", "matmul"),
        _precision("cuda", "conv"),
        torch._C._get_cudnn_enabled(),
        deterministic,
        deterministic and torch._C._get_deterministic_fill_uninitialized_memory(),
        torch.get_default_dtype(),
        _LEAST_NORMAL / 2 == 0,
    )


def current() -> Settings:
    return Settings(*current_values())


def is_in_dual_level() -> bool:
    """Whether forward-mode gradients are on. Dynamo is told to compile again if that changes."""
    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0


def backward_without_autocast() -> contextlib.AbstractContextManager[Any]:
    """By default AOTAutograd would narrow the gradients of a region that has turned it off."""
    chosen = config.backward_pass_autocast
    chosen = "off" if chosen == "same_as_forward" else chosen
    return config.patch(backward_pass_autocast=chosen)  # pyright: ignore[reportAttributeAccessIssue]


def without_autocast(run: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has its casts already, and a backward pass may start inside `torch.autocast`."""

    def call(*inputs: Any) -> Any:
        with torch._C._DisableAutocast():
            return run(*inputs)

    return call


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """The caller's modes were applied when the graph was traced, and must not act on it again."""
    with (
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield
