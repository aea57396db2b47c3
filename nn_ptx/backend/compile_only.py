"""Compiles for tensors that hold no memory, so that many processes can compile at once."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed, Unsupported
from torch.utils._pytree import tree_leaves

from . import entry
from .compiled import listeners

# Work for PyTorch, found on a call or before it, or a graph break.
NOT_STRICT = (NotImplementedError, BackendCompilerFailed, Unsupported)


class _CompiledError(Exception):
    """Ends a call before its first kernel."""


def _stop(*_: Any) -> None:
    raise _CompiledError


def allow_warnings() -> None:
    """From now on a layer that warns does not break the graph, for any backend."""
    torch._dynamo.config.reorderable_logging_functions.add(warnings.warn)


def hollow(model: torch.nn.Module, inputs: Sequence[Any]) -> None:
    """Frees their memory. Afterwards only `compile_only` may be given them."""
    for x in tree_leaves((inputs, model.state_dict())):
        if isinstance(x, torch.Tensor) and x.is_cuda:
            x.untyped_storage().resize_(0)
    torch.cuda.empty_cache()


def compile_only(
    function: Callable[..., Any], given: Sequence[Any], backend: str, **options: Any
) -> Any:
    """The function as one graph, by "inductor", or strictly by "ptxgym". It has not run yet."""
    stops = [_stop]

    def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        run = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        return lambda *given: (stops[0] if stops else run)(*given)

    ours: dict[str, Any] = {"backend": entry.compile_graph, "options": {"strict": True, **options}}
    chosen: dict[str, Any] = ours if backend == "ptxgym" else {"backend": inductor}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, **chosen)
    listeners.append(_stop)
    try:
        with contextlib.suppress(_CompiledError):
            compiled(*given)
    finally:
        listeners.remove(stops.pop())
    return compiled
