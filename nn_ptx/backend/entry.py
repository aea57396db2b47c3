"""The backend that `torch.compile` calls."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import reset_code
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..tensors import without_collection
from .attention import traced_whole
from .compiled import Compiled, SavedTensors
from .options import Options
from .pieces import in_pieces, untraceable
from .tracing.overlaps import ByOverlap
from .tracing.storages import aliasing_steps, skip_idle_dropouts

# Whole, these would keep log-probabilities of twice the logits' size for the backward pass.
_LOSSES = ["_log_softmax", "_log_softmax_backward_data", "nll_loss_forward", "nll_loss_backward"]
_RECOMPUTED = get_decompositions([getattr(torch.ops.aten, x) for x in (*_LOSSES, "detach")])
_MIXED_OVERLAP = "a graph", "it writes to an input that overlaps one of another type or storage"


class _Tracing:
    """One pass of a graph through AOTAutograd, which calls `forward` at once."""

    def __init__(self, graph: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self._options = options
        self._saved: SavedTensors | None = None
        self.writes: list[bool] = []  # whether to each of AOTAutograd's inputs
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
        backend = aot_autograd(
            fw_compiler=self._forward,
            bw_compiler=lambda module, _: self._backward(module),
            decompositions=dict(_RECOMPUTED) if trains else {},
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )
        with traced_whole(options.strict), without_collection():
            self.run = backend(graph, inputs)

    def _forward(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        about: Any = TracingContext.get().fw_metadata
        self.writes = [x.mutates_data for x in about.input_info]
        aliasing = aliasing_steps(module, about.num_forward)
        if aliasing or any(map(untraceable, module.graph.nodes)):
            return in_pieces(module, self._options, aliasing)
        if about.num_forward < len(module.graph.output_node().args[0]):  # pyright: ignore[reportArgumentType]
            self._saved = SavedTensors()
        return Compiled(module, self._options, guarded=True, saved=self._saved)

    def _backward(self, module: GraphModule) -> Callable[..., Any]:
        if any(map(untraceable, module.graph.nodes)):
            return in_pieces(module, self._options, ())
        about = getattr(TracingContext.try_get(), "fw_metadata", None)
        if self._saved and about:
            self._saved.donated = about.bw_donated_idxs or ()
        return Compiled(module, self._options, saved=self._saved, is_backward=True)


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend "ptxgym". `options` are the fields of `Options`."""
    if mode not in (None, "default", "reduce-overhead"):
        raise ValueError(f"the ptxgym backend has no mode {mode!r}: use default or reduce-overhead")
    chosen = Options.of({"graphs": mode == "reduce-overhead", **(options or {})})
    return compile_with(chosen, graph, example_inputs)


def compile_with(
    chosen: Options, graph: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    skip_idle_dropouts(graph)
    first = _Tracing(graph, example_inputs, chosen)
    if not any(first.writes):
        return first.run

    def retrace(inputs: Sequence[Any]) -> Callable[..., Any]:
        fakes = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        examples = [fakes.from_tensor(x) if isinstance(x, Tensor) else x for x in inputs]
        with tracing(TracingContext(fakes)):
            return _Tracing(graph, examples, chosen).run

    def by_pytorch(*inputs: Any) -> Any:
        chosen.report([_MIXED_OVERLAP])
        return graph(*inputs)

    written = [n for n, writes in enumerate(first.writes) if writes]
    if len(first.writes) > len(example_inputs):  # A tensor subclass has been taken apart.
        written = range(len(example_inputs))
    is_merged = len(first.writes) < len(example_inputs)
    return ByOverlap(first.run, example_inputs, None if is_merged else written, retrace, by_pytorch)


def in_new_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo remembers each frame that it has compiled or given up on, and is silent about it."""

    def call(*inputs: Any, **options: Any) -> Any:
        return function(*inputs, **options)

    call.__code__ = call.__code__.replace()
    weakref.finalize(call, reset_code, call.__code__).atexit = False  # That frees its CUDA graphs.
    return call


def without_limits() -> Any:
    """Dynamo would stop compiling a function after eight sizes, and overlook new hooks."""
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 20)
    return torch._dynamo.config.patch(limits | {"skip_nnmodule_hook_guards": False})
