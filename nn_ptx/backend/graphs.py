"""Traces a model into the compiler's graphs, and stops there."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.fx import GraphModule

from ...compiler.graph.graph import Graph
from ..tensors import without_collection
from . import settings
from .caching import Uncached
from .entry import Tracing, in_new_frame
from .flex import take_flex_attention
from .options import Options
from .pieces import untraceable
from .traced import Traced
from .tracing.storages import skip_idle_dropouts
from .tracing.tracer import Layout, Tracer


class _TracedError(Exception):
    """Ends a call before anything runs."""


def _stop(*_: Any) -> None:
    raise _TracedError


def graphs_of(function: Callable[..., Any], inputs: Sequence[Any] = ()) -> list[Graph]:
    """Returns the forward pass, and the backward pass if a result needs a gradient."""
    options = Options(agent="rule")
    passes: list[tuple[Traced, list[Any]]] = []

    class Keeping(Tracing):
        def forward(self, module: GraphModule, examples: Sequence[Any]) -> Uncached:
            take_flex_attention(module)
            is_whole = not any(map(untraceable, module.graph.nodes))
            if not is_whole or (traced := Traced.of(module)).in_storages:
                raise NotImplementedError("the backend runs it in several pieces")
            values = (node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
            passes.append((traced, [Layout.of(x) if torch.is_tensor(x) else x for x in values]))
            return Uncached(_stop, ())

        backward = forward

    def backend(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        skip_idle_dropouts(graph)
        Keeping(graph, examples, options, is_cached=False)
        return _stop

    compiled = torch.compile(in_new_frame(function), backend=backend, fullgraph=True, dynamic=False)
    try:
        with contextlib.suppress(_TracedError):
            compiled(*inputs)
    except TorchDynamoException as error:
        cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise ValueError(f"the model is not one graph: {cause}") from None
    with without_collection(), settings.without_modes():
        return [Tracer(options).trace(traced.listing, layouts) for traced, layouts in passes]
