"""A graph of AOTAutograd's as a callable. Kernels are made on the first call with each layout."""

import dataclasses
import functools
import math
import operator
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import SymInt, Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.fx import GraphModule

from . import settings
from .accuracy import CallCheck
from .bucketed import Bucketed, varies
from .options import Options, UnverifiedWarning
from .programs import Program, program_for
from .running.host import materialised
from .sizes.interpreting import Bucket
from .tracing.storages import pass_whole_storages, storage_and_layout
from .tracing.tracer import Layout
from .trees import copies

Listener = Callable[[Program, Sequence[Any]], None]
listeners: list[Listener] = []  # Each hears of every call, with its inputs.
_saved_tensor_hooks = functools.partial(_top_saved_tensors_default_hooks, True)
_MOST_LAYOUTS = 512  # that a graph remembers


@dataclasses.dataclass
class SavedTensors:
    """What a forward pass and its backward pass know of the tensors between them."""

    donated: Sequence[int] = ()  # the inputs that the backward pass may overwrite
    were_hooked: bool = False  # Then the user's hooks may hold them, on any stream.


class Compiled:
    """Unless Dynamo has `guarded` its inputs' layouts, it looks at them in each call."""

    def __init__(
        self,
        module: GraphModule,
        options: Options,
        guarded: bool = False,
        saved: SavedTensors | None = None,
        is_backward: bool = False,
    ) -> None:
        self._module, self._options = module, options
        self._saves = None if is_backward else saved
        self._restores = saved if is_backward else None
        self._constants = _constants_as_inputs(module)
        self._in_storages = pass_whole_storages(module)
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._bucketed = None if self._in_storages else Bucketed.of(module, examples)
        self._guarded = guarded and not self._in_storages
        if self._bucketed:
            self._guarded &= all(isinstance(x, Tensor | SymInt) or type(x) is int for x in examples)
        else:
            self._guarded &= all(isinstance(x, Tensor) and not varies(x) for x in examples)
        self._known: dict[Any, tuple[Program, Callable[..., Any]]] = {}
        # It takes a list. PyTorch's wrappers copy only an instance's attributes.
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        inputs += self._constants
        addresses = self._addresses(inputs) if self._guarded else None
        # Dynamo's guards let a tensor through that is zero in name only, and has no address.
        if addresses is not None and all(addresses):
            layouts = math.gcd(16, *addresses) == 16 or bytes([x % 16 == 0 for x in addresses])
        else:
            addresses, layouts = None, self._layouts(inputs)
        sizes = None
        if self._bucketed:
            inputs.append(sizes := self._bucketed.buckets.read(inputs))
            addresses = addresses and [*addresses, 0]
        mode = settings.current_values(), self._restores and self._restores.were_hooked
        key = layouts, sizes, mode
        program, run = self._known.get(key) or self._first_call(key, inputs)
        for listener in listeners:
            listener(program, inputs)
        if self._saves and _saved_tensor_hooks():
            self._saves.were_hooked = True
        return run(inputs, addresses)

    def _addresses(self, inputs: list[Any]) -> list[int]:
        """A number counts as aligned."""
        if not self._bucketed:
            return [*map(Tensor.data_ptr, inputs)]
        return [16 if type(x) is int else x.data_ptr() for x in inputs]

    def _layouts(self, inputs: list[Any]) -> tuple[Any, ...]:
        """It also puts the inputs in the form that kernels read."""
        inputs[:] = [materialised(x) if isinstance(x, Tensor) else x for x in inputs]
        for n in self._in_storages:
            inputs[n], layout = storage_and_layout(inputs[n])
            inputs.append(layout)
        return tuple([_signature(x) for x in inputs])

    def _described(self, inputs: list[Any]) -> list[Any]:
        described = [
            Layout.of(x, x.data_ptr() % 16 == 0) if isinstance(x, Tensor) else x for x in inputs
        ]
        if self._restores and not self._restores.were_hooked:
            owners = Counter(x.untyped_storage()._cdata for x in inputs if isinstance(x, Tensor))
            for n in self._restores.donated:
                if isinstance(x := inputs[n], Tensor) and owners[x.untyped_storage()._cdata] == 1:
                    described[n] = described[n]._replace(is_donated=True)
        return described

    def _loaded(
        self, inputs: list[Any], described: list[Any], bucket: Bucket | None = None
    ) -> tuple[Program, Callable[..., Any]]:
        start = time.perf_counter()
        options = self._options
        if bucket and bucket.is_bound_by_host:
            options = dataclasses.replace(options, graphs=True)
        program = program_for(self._module, described, options, inputs, bucket)
        self._options.report(program.fallbacks)
        run = program.load(replays=options.graphs)
        if any(
            isinstance(x, Layout) and x.device.type == "cpu" and not x.aligned for x in described
        ):
            run = functools.partial(_on_whole_elements, run, program.executable.changed_inputs)
        program.compile_seconds = time.perf_counter() - start
        return program, run

    def _first_call(self, key: Any, inputs: list[Any]) -> tuple[Program, Callable[..., Any]]:
        """With these layouts and sizes."""
        found = self._bucketed and self._bucketed.program(
            key, inputs, self._described, self._loaded
        )
        program, run = found or self._loaded(inputs, self._described(inputs))
        if self._options.verify:
            self._verify(run, inputs)
        if len(self._known) >= _MOST_LAYOUTS:
            self._known.pop(next(iter(self._known)), None)
        self._known[key] = program, run
        return program, run

    def _verify(self, run: Callable[..., Any], inputs: list[Any]) -> None:
        # All ranks must run a collective equally often.
        may_repeat = "c10d" not in self._module.code
        with settings.without_modes():
            check = CallCheck(self._module.forward, inputs, may_repeat=may_repeat)
            verdict = check(lambda *given: run(list(given)), self._options.atol)
        if verdict.doubt:
            message = f"ptxgym's verify cannot tell whether a graph is right: {verdict.doubt}"
            warnings.warn(message, UnverifiedWarning, stacklevel=1)


def _on_whole_elements(
    run: Callable[..., Any], changed: Sequence[int], inputs: list[Any], _: Any = None
) -> Any:
    """Weights that are mapped from a file may start at any byte, where no kernel can read them."""
    tensors = ((n, x) for n, x in enumerate(inputs) if isinstance(x, Tensor))
    moved = {n: (x, copies(x)) for n, x in tensors if x.data_ptr() % x.element_size()}
    for n, (_, copy) in moved.items():
        inputs[n] = copy
    results = run(inputs)
    for n in moved.keys() & changed:
        moved[n][0].detach().copy_(moved[n][1])
    return results


def _signature(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0
    return repr(x)


def _constants_as_inputs(module: GraphModule) -> list[Any]:
    graph, constants = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        constants.append(operator.attrgetter(str(node.target))(module))
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            given = graph.placeholder(f"constant_{len(constants)}")
        given.meta["val"] = constants[-1]
        node.replace_all_uses_with(given)
        graph.erase_node(node)
    module.recompile()
    return constants
