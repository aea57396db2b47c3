"""The backend that `torch.compile` calls."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..tensors import without_collection
from . import saving, settings
from .activations import ask_about_activations
from .attention import traced_whole
from .caching import Cacheable, Uncached, cached, for_aot_compile
from .compiled import Compiled, SavedTensors
from .flex import take_flex_attention
from .operations.lists import WITH_VARYING_FLOATS
from .options import MODES, Options
from .pieces import in_pieces, untraceable
from .progress import stage
from .traced import Traced
from .tracing.overlaps import ByOverlap
from .tracing.storages import aliasing_steps, skip_idle_dropouts
from .versions import naming_versions

_MIXED_OVERLAP = "a graph", "it writes to an input that overlaps one of another type or storage"
_DUAL_LEVEL = "a graph", "forward-mode gradients would be lost in it"


class Tracing:
    """One pass of a graph through AOTAutograd, which compiles both passes at once or loads them."""

    def __init__(
        self, graph: GraphModule, inputs: Sequence[Any], options: Options, is_cached: bool = True
    ) -> None:
        self._options = options
        self._saved: SavedTensors | None = None
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
        is_static = not any(isinstance(x, torch.SymInt | torch.SymFloat) for x in inputs)
        backend = aot_autograd(
            fw_compiler=SerializableAOTDispatchCompiler(Cacheable, self.forward),
            bw_compiler=SerializableAOTDispatchCompiler(Cacheable, self.backward),
            decompositions=WITH_VARYING_FLOATS | (saving.DECOMPOSITIONS if trains else {}),
            partition_fn=self._partitioned,
            keep_inference_input_mutations=True,
        )
        with (
            stage("tracing"),
            settings.backward_without_autocast(),
            cached(graph, inputs, options, is_cached) as self._passes,
            traced_whole(options.strict),
            saving.interpolations_whole() if trains and is_static else contextlib.nullcontext(),
            without_collection(),
        ):
            self.run = backend(graph, inputs)

    @property
    def writes(self) -> Sequence[bool]:
        """Says for each of AOTAutograd's inputs whether the graph writes to it."""
        return max((x.writes for x in self._passes), key=len, default=())

    def _partitioned(self, module: GraphModule, *given: Any, **options: Any) -> Any:
        ask_about_activations(module, self._options.new_agent())
        return saving.partitioned(module, *given, **options)

    def forward(self, module: GraphModule, examples: Sequence[Any]) -> Cacheable:
        about: Any = TracingContext.get().fw_metadata
        writes = [x.mutates_data for x in about.input_info]
        if about.num_forward < len(module.graph.output_node().args[0]):  # pyright: ignore[reportArgumentType]
            self._saved = SavedTensors(list(about.bw_donated_idxs or ()))
        # PyTorch would refuse `retain_graph`, which we look at ourselves.
        if about.bw_donated_idxs:
            about.bw_donated_idxs.clear()
        take_flex_attention(module)
        aliasing = aliasing_steps(module, about.num_forward)
        if aliasing or any(map(untraceable, module.graph.nodes)):
            self._saved = None
            made = Uncached(in_pieces(module, self._options, aliasing), writes)
        else:
            saving.keep_version_counters(module, about)
            made = Compiled(Traced.of(module), self._options, True, self._saved, writes=writes)
        self._passes.append(made)
        return made

    def backward(self, module: GraphModule, examples: Sequence[Any]) -> Cacheable:
        take_flex_attention(module)
        if any(map(untraceable, module.graph.nodes)):
            return Uncached(in_pieces(module, self._options, ()), ())
        return Compiled(Traced.of(module), self._options, saved=self._saved, is_backward=True)


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend "ptxgym". It takes Inductor's modes. `options` are the fields of `Options`."""
    if (mode or "default") not in MODES:
        raise ValueError(f"the ptxgym backend has no mode {mode!r}: use {', '.join(MODES)}")
    chosen = Options.of({**MODES[mode or "default"], **(options or {})})
    return for_aot_compile(compile_with(chosen, graph, example_inputs))


@naming_versions()
def compile_with(
    chosen: Options, graph: GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    if settings.is_in_dual_level():
        chosen.report([_DUAL_LEVEL])
        return graph.forward
    skip_idle_dropouts(graph)
    first = Tracing(graph, example_inputs, chosen)
    if not any(first.writes):
        return first.run

    def retrace(inputs: Sequence[Any]) -> Callable[..., Any]:
        fakes = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        examples = [fakes.from_tensor(x) if isinstance(x, Tensor) else x for x in inputs]
        with tracing(TracingContext(fakes)):
            return Tracing(graph, examples, chosen, is_cached=False).run

    def by_pytorch(*inputs: Any) -> Any:
        chosen.report([_MIXED_OVERLAP])
        return graph(*inputs)

    written = [n for n, writes in enumerate(first.writes) if writes]
    if len(first.writes) > len(example_inputs):  # A tensor subclass has been taken apart.
        written = range(len(example_inputs))
    is_merged = len(first.writes) < len(example_inputs)
    return ByOverlap(first.run, example_inputs, None if is_merged else written, retrace, by_pytorch)


def in_new_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the function in new code, so that Dynamo forgets having compiled or skipped it."""

    def call(*inputs: Any, **options: Any) -> Any:
        return function(*inputs, **options)

    call.__code__ = call.__code__.replace()
    weakref.finalize(call, reset_code, call.__code__).atexit = False  # That frees its CUDA graphs.
    return call


def without_limits() -> Any:
    """Lifts Dynamo's limit of eight compiles for a function, and makes it notice new hooks."""
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 20)
    return torch._dynamo.config.patch(limits | {"skip_nnmodule_hook_guards": False})
