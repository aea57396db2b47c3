"""A graph compiled for one layout of its inputs: its kernels, and the wrapper that runs them."""

import dataclasses
import functools
import hashlib
import json
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import compiler, grammar
from ...compiler import Rule, Target
from ...compiler.codegen.kernels import Launch, arrays_of
from ...compiler.executable.horizontal import joined
from ...compiler.executable.memory import Arena, arena_for
from ...compiler.fusion.in_place import overwritten
from ...compiler.graph.nodes import INPUT, RESULT, View
from ...compiler.pipeline import plan
from ...compiler.scheduling.learned.chooser import Chooser, Pick
from ...compiler.scheduling.learned.measuring import Kernels, Timer, measured
from ...compiler.scheduling.learned.policy import Proposer
from ...files import cached_bytes
from ...grammar.kernels.program import ATOMIC
from ...ptx_kernels import loops
from ...runtime import prepared
from ..tensors import without_collection
from . import calls, settings
from .kernels import CompiledKernel, Lowering, loaded
from .operations import NAMESPACES
from .options import Options
from .timing import kernel_seconds
from .tracing import Layout, Tracer
from .trees import copies
from .wrapper import write_wrapper

_DEEPEST = 20_000  # Expressions are walked by recursion.
_ONE_AT_A_TIME = threading.RLock()


@dataclasses.dataclass
class Program:
    source: str
    kernels: list[CompiledKernel]
    fallbacks: list[tuple[str, str]]  # each operation's name, and the reason
    compile_seconds: float = 0
    devices: Sequence[str] = ()
    changed: Sequence[int] = ()  # the positions of the inputs that it writes to

    @property
    def can_be_replayed(self) -> bool:
        """PyTorch's operators may wait for the card, and the host's work is in no CUDA graph."""
        on_one_gpu = len(self.devices) == 1 and self.devices[0].startswith("cuda")
        return on_one_gpu and bool(self.kernels) and not self.fallbacks

    def load(
        self, around: Callable[[CompiledKernel, Any], Any] | None = None
    ) -> Callable[..., Any]:
        """The function takes a list of inputs, which it empties so that they can be freed."""
        launches = loaded(self.kernels)
        launches = list(map(around, self.kernels, launches)) if around else launches
        names: dict[str, Any] = {**vars(calls), "kernels": launches}
        exec(compile(self.source, "<ptxgym wrapper>", "exec"), names)
        return settings.without_autocast(names["run"]) if self.fallbacks else names["run"]


def target_of(device: str) -> Target:
    """The CPU device gets an H100's kernels, without clusters."""
    if device == "cpu":
        return Target(is_gpu=False)
    card = prepared.card(torch.device(device).index)
    return Target(card.arch, card.multiprocessors, card.has_clusters, card.shared_bytes)


@functools.cache
def fingerprint() -> str:
    folders = [
        Path(str(x)).parent for x in (__file__, compiler.__file__, grammar.__file__, loops.__file__)
    ]
    folders[-1] = folders[-1].parent
    files = (
        x
        for folder in folders
        for x in sorted(folder.rglob("*"))
        if x.suffix in (".py", ".lark", ".json", ".jinja", ".npz")
    )
    return hashlib.sha256(b"".join(x.read_bytes() for x in files)).hexdigest()


def _compiled(
    module: Callable[..., Any],
    inputs: Sequence[Any],
    atol: float,
    agent: Rule,
    joins: bool = True,
    for_graphs: bool = False,
) -> tuple[Program, list[Pick | None]]:
    """Also returns the pick behind each kernel, in the order that they have without `joins`."""
    tracer = Tracer(atol)
    outputs, graph = tracer.trace(module, inputs), tracer.graph
    targets = {
        x: target_of(x)
        for x in {node.device for node in graph.nodes}
        if x.startswith(("cpu", "cuda"))
    }
    given = {node.detail: node for node in graph.nodes if node.kind == INPUT}
    changed = sorted({x.memory.detail for x in graph.nodes if x.changes_an_input})
    results = [x.node for x in outputs if isinstance(x, View)]
    planned = plan(graph, results, agent, targets)
    lowering = Lowering(targets, for_graphs)
    if joins:
        steps = joined(planned, lowering.entry, targets, for_graphs)
    else:
        steps = [[x] if isinstance(x, Launch) else x for x in planned]
    donated = {node for n, node in given.items() if inputs[n].is_donated}
    if for_graphs:  # A graph never frees its arrays.
        donated |= {x for step in steps for x in arrays_of(step) if x.kind not in (INPUT, RESULT)}
    returned = {x.memory for x in results}
    aliases = overwritten(steps, donated if joins else (), returned)
    arena = arena_for(steps, returned, aliases) if for_graphs and len(targets) == 1 else Arena()
    kernels = [lowering.kernel(x, aliases) for x in steps if isinstance(x, list)]
    launches = (x for x in planned if isinstance(x, Launch))
    arguments = [given.get(n) for n in range(len(inputs))]
    source = write_wrapper(arguments, steps, outputs, aliases, arena)
    picks = [agent.behind(x) if isinstance(agent, Chooser) else None for x in launches]
    program = Program(source, kernels, tracer.fallbacks, devices=sorted(targets), changed=changed)
    return program, picks


def _timer(
    compiled: Callable[[Rule], tuple[Program, list[Pick | None]]], given: Sequence[Any]
) -> Timer:
    """It runs each plan that has a new kernel, on copies of the inputs."""
    seconds: dict[tuple[str, int], float] = {}

    def around(kernel: CompiledKernel, launch: prepared.Launch) -> prepared.Launch:
        def measure(stream: int, *pointers: int) -> None:
            key = kernel.ptx, kernel.grid
            if key in seconds or f"{ATOMIC}." in kernel.sass:  # Atomics must run only once.
                seconds.setdefault(key, 0)
                launch(stream, *pointers)
            else:
                seconds[key] = kernel_seconds(kernel.device, launch, pointers)

        return measure

    def timer(agents: Sequence[Chooser]) -> list[Kernels]:
        plans, found = [*map(compiled, agents)], []
        loaded([x for program, _ in plans for x in program.kernels if x.device != "cpu"])
        for program, picks in plans:
            keys = [(x.ptx, x.grid) for x in program.kernels]
            if set(keys) - seconds.keys():
                with torch.random.fork_rng([x for x in program.devices if x != "cpu"]):
                    program.load(around)(copies(given))
            found.append([(pick, seconds[key]) for key, pick in zip(keys, picks, strict=True)])
        return found

    return timer


def program_for(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: Options, given: Sequence[Any] = ()
) -> Program:
    """`inputs` are the layouts and numbers of what is `given`. Our own agents' plans are cached."""
    current = settings.current()
    measurements = 0 if current.deterministic else options.measurements  # Timings do not repeat.

    def build() -> bytes:
        # Compiling makes many small objects, and each full collection walks all of PyTorch's.
        with _ONE_AT_A_TIME, without_collection(), settings.without_modes():
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(max(limit, _DEEPEST))
            try:
                compiled = functools.partial(_compiled, module, inputs, options.atol)
                agent = options.new_agent()
                if measurements and isinstance(agent, Proposer):
                    timer = _timer(functools.partial(compiled, joins=False), given)
                    agent = measured(agent, measurements, timer)
                program, _ = compiled(agent, for_graphs=options.graphs)
                return json.dumps(dataclasses.asdict(program)).encode()
            finally:
                sys.setrecursionlimit(limit)

    devices = sorted(
        {str(x.device) for x in inputs if isinstance(x, Layout) and x.device.type == "cuda"}
    )
    devices += (
        [f"cuda:{torch.cuda.current_device()}"] if "cuda" in module.code and not devices else []
    )
    circumstances = (
        torch.__version__,
        (options.atol, options.agent, measurements, options.graphs),
        [torch.cuda.get_device_name(x) for x in devices if measurements],
        current,
        [current.allows_tf32(x) for x in ("matmul", "conv")],
        [*map(target_of, devices)],
    )
    key = repr((fingerprint(), circumstances, module.code, inputs)).encode()
    # Another library's operator may announce other results tomorrow.
    own = all(getattr(x.target, "namespace", "aten") in NAMESPACES for x in module.graph.nodes)
    fields = json.loads(
        cached_bytes("plans", key, build)
        if own and options.agent in ("ppo", "search", "rule")
        else build()
    )
    return Program(**fields | {"kernels": [CompiledKernel(**x) for x in fields["kernels"]]})
