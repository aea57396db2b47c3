"""A graph compiled for one layout of its inputs."""

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import compiler, grammar, nn_ptx, ptx_kernels
from ...compiler import Target
from ...compiler.executable.assembly import Usage
from ...compiler.executable.executable import CompiledKernel, Executable, from_json, to_json
from ...compiler.executable.formulas import Formula
from ...compiler.executable.loading import graph_of, loaded, unload_unused
from ...compiler.executable.runner import Runner
from ...compiler.pipeline import Compiler
from ...compiler.pipeline import prepared as prepared_graph
from ...compiler.scheduling.learned.measuring import measured, quickest_fusion
from ...compiler.scheduling.learned.policy import Proposer
from ...files import cached_bytes
from ...runtime import prepared
from ..tensors import without_collection
from . import settings
from .options import NAMED_AGENTS, Options
from .running.host import TorchHost
from .running.tuning import Around, plan_timer
from .sizes.interpreting import Bucket, Interpreter, PinError
from .tracing.listing import Listing, Source
from .tracing.tracer import Layout, Tracer

_ONE_AT_A_TIME = threading.RLock()


@dataclasses.dataclass
class Program:
    executable: Executable
    fallbacks: Sequence[tuple[str, str]] = ()  # each operation's name, and the reason
    devices: Sequence[str] = ()
    condition: Formula = True  # on the sizes, for which it is right
    held: Sequence[tuple[str, int, int]] = ()  # arrays' names, each with its step and its result
    compile_seconds: float = 0
    sources: Sequence[Source] = ()  # of its graph's steps
    is_backward: bool = False

    def sources_of(self, kernel: CompiledKernel) -> list[Source]:
        """Returns the kernel's places in the user's code: at least one, with its anchor's first."""
        known = (self.sources[step] for step in kernel.steps if step < len(self.sources))
        return list(dict.fromkeys(filter(any, known))) or [Source()]

    def __str__(self) -> str:
        kernels = {
            x.sass: f"// {x.name}: {self.sources_of(x)[0]}\n{x.sass}" for x in self.kernels[::-1]
        }
        return "\n\n".join([str(self.executable), *reversed(kernels.values())])

    @property
    def kernels(self) -> list[CompiledKernel]:
        return self.executable.kernels

    @property
    def can_be_replayed(self) -> bool:
        devices = {kernel.device for kernel in self.kernels} or {*self.devices}
        return len(devices) == 1 and devices.pop().startswith("cuda")

    def load(self, around: Around | None = None, replays: bool = False) -> Callable[..., Any]:
        """Loads the kernels. The result takes a list of inputs, and empties it to free them."""
        launches = loaded(self.kernels)
        launches = list(map(around, self.kernels, launches)) if around else launches
        make_graph = graph_of if replays and self.can_be_replayed else None
        host = TorchHost(replays=bool(make_graph))
        if not host.is_capturing():
            unload_unused(self.kernels)
        run = Runner(self.executable, host, launches, make_graph, self.is_backward).__call__
        return settings.without_autocast(run) if self.fallbacks else run


def target_of(device: str) -> Target:
    """The CPU device gets an H100's kernels, without clusters, which would gain nothing there."""
    if device == "cpu":
        return Target(is_gpu=False)
    card = prepared.card_at(device)
    has_clusters, largest = card.largest_cluster > 1, card.largest_cluster
    return Target(card.arch, card.multiprocessors, has_clusters, card.shared_bytes, True, largest)


@functools.cache
def fingerprint() -> str:
    packages = compiler, grammar, nn_ptx, ptx_kernels
    paths = (path for package in packages for path in sorted(Path(package.__path__[0]).rglob("*")))
    sources = (path for path in paths if path.suffix in (".py", ".lark", ".json", ".jinja", ".npz"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def compiled(
    module: Callable[..., Any] | Bucket,
    inputs: Sequence[Any],
    options: Options,
    given: Sequence[Any] = (),
) -> Program:
    tracer, condition = Tracer(options), True
    if isinstance(module, Bucket):
        interpreter = Interpreter(tracer, module)
        graph = interpreter.trace(inputs)
        condition = interpreter.arguments.condition
    else:
        graph = tracer.trace(module, inputs)
    graph = dataclasses.replace(graph, repeats=settings.current().deterministic)
    layouts = {position: x for position, x in enumerate(inputs) if isinstance(x, Layout)}
    devices = sorted(graph.devices | {str(layout.device) for layout in layouts.values()})
    targets = {name: target_of(name) for name in devices if name.startswith(("cpu", "cuda"))}
    agent = options.new_agent()
    if options.measurements and isinstance(agent, Proposer):

        def load(executable: Executable, around: Around) -> Callable[..., Any]:
            return Program(executable, tracer.fallbacks).load(around)

        count, timer = options.measurements, plan_timer(graph, targets, given, load)
        fusion = quickest_fusion(agent, count, timer, prepared_graph(graph, agent, targets))
        agent = measured(agent, count, timer, fusion)
    donated = {position for position, layout in layouts.items() if layout.is_donated}
    plan = Compiler(targets, Usage(options.graphs, donated)).plan(graph, agent)
    names = {array.name for array in plan.executable.arrays if array}
    held = [(name, *result) for name, result in tracer.held.items() if name in names]
    return Program(plan.executable, tracer.fallbacks, list(targets), condition, held)


def program_for(
    listing: Listing,
    inputs: Sequence[Any],
    options: Options,
    given: Sequence[Any] = (),
    bucket: Bucket | None = None,
) -> Program:
    """`inputs` are the layouts and numbers of what is `given`. Our own agents' plans are cached.

    For a `bucket` it may raise `PinError`.
    """
    current = settings.current()
    if current.deterministic:  # Timings do not repeat.
        options = dataclasses.replace(options, measurements=0)

    def build() -> bytes:
        # Compiling makes many small objects, and each full collection walks all of PyTorch's.
        with _ONE_AT_A_TIME, without_collection(), settings.without_modes():
            try:
                program = compiled(bucket or listing, inputs, options, given)
            except PinError as error:
                return to_json([None, str(error), error.symbols]).encode()
        facts = program.fallbacks, program.devices, program.condition, program.held
        return to_json([program.executable, *facts]).encode()

    cards = sorted(
        {str(x.device) for x in inputs if isinstance(x, Layout) and x.device.type == "cuda"}
    )
    if listing.names_a_gpu and not cards:
        cards = [f"cuda:{torch.cuda.current_device()}"]
    circumstances = (
        torch.__version__,
        (options.atol, options.agent, options.measurements, options.graphs, options.precision),
        [torch.cuda.get_device_name(card) for card in cards if options.measurements],
        options.strict,
        current,
        [current.allows_tf32(operation) for operation in ("matmul", "conv")],
        [*map(target_of, cards)],
        bucket and (bucket.fingerprint, bucket.ranges, bucket.variant),
    )
    key = repr((fingerprint(), circumstances, listing.fingerprint, inputs)).encode()
    is_cached = listing.is_ours and options.agent in NAMED_AGENTS
    executable, *fields = from_json(cached_bytes("plans", key, build) if is_cached else build())
    if executable is None:
        raise PinError(*fields)
    return Program(executable, *fields)
