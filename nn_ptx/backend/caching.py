"""Lets PyTorch keep our traced graphs in its own cache, so that a second process traces less."""

import contextlib
import contextvars
import hashlib
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor.codecache import FxGraphCachePickler
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule, Node

from . import settings
from .operations import NAMESPACES
from .options import NAMED_AGENTS, Options
from .programs import fingerprint
from .tracing.listing import Source
from .trees import is_plain

_made = contextvars.ContextVar[list["Cacheable"] | None]("the graphs of a compile", default=None)


class Cacheable(OutputCode):
    """A graph as a callable. `writes` says for each input whether it writes to it."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # pyright: ignore[reportAssignmentType]

    def __init__(self, writes: Sequence[bool]) -> None:
        super().__init__()
        self.writes = writes
        self.unguarded_writes: list[int] = []
        # It takes a list. PyTorch's wrappers copy only an instance's attributes.
        self._boxed_call = True

    def post_compile(self, *_: Any, **__: Any) -> None:
        """PyTorch calls this on a graph that it has loaded from its cache."""
        if (made := _made.get()) is not None:
            made.append(self)
        else:  # Nothing can trace it again for inputs that overlap.
            self.unguarded_writes = [n for n, writes in enumerate(self.writes) if writes]


class Uncached(Cacheable):
    def __init__(self, run: Callable[[list[Any]], Any], writes: Sequence[bool]) -> None:
        super().__init__(writes)
        self._run = run

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        raise autograd_cache.BypassAOTAutogradCache("ptxgym runs this graph in pieces")


def _reads_a_float(node: Node) -> bool:
    return node.target == "item" and isinstance(node.meta.get("example_value"), torch.SymFloat)


def _may_be_cached(parts: Sequence[GraphModule], inputs: Sequence[Any], options: Options) -> bool:
    """Rules out what PyTorch's key does not cover: other libraries' operators, and aliasing.

    Nor does it cover the value of a float that varies, which a trace may still hold as a constant.
    """
    nodes = [node for part in parts for node in part.graph.nodes]
    if any(map(_reads_a_float, nodes)):
        return False
    targets = (node.target for node in nodes)
    operators = torch._ops.OpOverload | torch._ops.OpOverloadPacket
    spaces = {str(target).partition(".")[0] for target in targets if isinstance(target, operators)}
    storages = [x.untyped_storage()._cdata for x in inputs if is_plain(x)]
    are_apart = len(set(storages)) == len(storages)
    return are_apart and spaces <= NAMESPACES.keys() and options.agent in NAMED_AGENTS


def _tag(parts: Sequence[GraphModule], options: Options, current: settings.Settings) -> str:
    """Adds to PyTorch's cache key what our trace depends on and Inductor's does not."""
    cuda = torch.backends.cuda
    kernels = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    flags = [torch.backends.mkldnn.enabled, *(is_enabled() for is_enabled in kernels)]
    sources = [Source.of(node) for part in parts for node in part.graph.nodes]
    facts = fingerprint(), options, current, torch.get_default_device(), flags, sources
    return (
        f"{torch.compiler.config.cache_key_tag} {hashlib.sha256(repr(facts).encode()).hexdigest()}"
    )


@contextlib.contextmanager
def _hashing_once() -> Iterator[None]:
    """PyTorch 2.11 hashes the graph a second time for its log, even if that is off."""
    pickler: Any = autograd_cache.AOTAutogradCachePickler
    if not autograd_cache.log.isEnabledFor(logging.DEBUG):
        pickler.debug_lines = lambda *_: []
    try:
        yield
    finally:
        pickler.debug_lines = FxGraphCachePickler.debug_lines


@contextlib.contextmanager
def cached(
    graph: GraphModule, inputs: Sequence[Any], options: Options, is_allowed: bool
) -> Iterator[list[Cacheable]]:
    """Configures AOTAutograd's cache, and yields a list that collects the graphs loaded from it."""
    parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
    current = settings.current()
    is_used = is_allowed and config.enable_autograd_cache and _may_be_cached(parts, inputs, options)
    # Only an entry that holds both passes can hold graphs other than Inductor's.
    ways = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    tag = _tag(parts, options, current) if is_used else uuid.uuid4().hex  # if forced on
    token = _made.set(loaded := [])
    try:
        with (
            config.patch(ways | {"enable_autograd_cache": is_used}),  # pyright: ignore[reportAttributeAccessIssue]
            torch.compiler.config.patch(cache_key_tag=tag),  # pyright: ignore[reportAttributeAccessIssue]
            _hashing_once(),
        ):
            yield loaded
    finally:
        _made.reset(token)


def for_aot_compile(run: Any) -> Any:
    """Makes the function serialisable for `aot_compile`. PyTorch 2.11 does so only for its own."""
    is_wanted = config.bypass_autograd_cache_key and getattr(run, "serialize", None)
    return BundledAOTAutogradSerializableCallable(run) if is_wanted else run
