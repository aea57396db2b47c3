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

from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.fx import GraphModule

from . import settings
from .accuracy import CallCheck
from .options import Options, UnverifiedWarning
from .programs import Program, program_for
from .running.host import materialised
from .running.replaying import Replayed
from .tracing.storages import pass_whole_storages, storage_and_layout
from .tracing.tracer import Layout
from .trees import copies

Listener = Callable[[Program, Sequence[Any]], None]
listeners: list[Listener] = []  # Each hears of every call, with its inputs.
_saved_tensor_hooks = functools.partial(_top_saved_tensors_default_hooks, True)
_BACKWARD_RERECORDS = 2  # It reads what a graph lends, and that may be recorded once or twice.


@dataclasses.dataclass
class SavedTensors:
    """What a forward pass and its backward pass know of the tensors between them."""

    num_user_outputs: int  # The forward pass's other results are saved.
    donated: Sequence[int] = ()  # the inputs that the backward pass may overwrite
    were_hooked: bool = False  # Then the user's hooks may hold them, on any stream.


class Compiled:
    """Unless its inputs' layouts are `fixed`, it looks at them in each call."""

    def __init__(
        self,
        module: GraphModule,
        options: Options,
        fixed: bool = False,
        saved: SavedTensors | None = None,
        is_backward: bool = False,
    ) -> None:
        self._module, self._options = module, options
        self._saves = None if is_backward else saved
        self._restores = saved if is_backward else None
        self._constants = _constants_as_inputs(module)
        self._in_storages = pass_whole_storages(module)
        self._fixed = fixed and not self._in_storages
        self._fixed &= all(isinstance(constant, Tensor) for constant in self._constants)
        self._is_backward = is_backward
        self._known: dict[Any, tuple[Program, Callable[..., Any]]] = {}
        # It takes a list. PyTorch's wrappers copy only an instance's attributes.
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        inputs += self._constants
        addresses = [*map(Tensor.data_ptr, inputs)] if self._fixed else None
        # Dynamo's guards let a tensor through that is zero in name only, and has no address.
        if addresses is not None and all(addresses):
            layouts = math.gcd(16, *addresses) == 16 or tuple([x % 16 == 0 for x in addresses])
        else:
            addresses, layouts = None, self._layouts(inputs)
        key = layouts, settings.current_values(), self._restores and self._restores.were_hooked
        program, run = self._known.get(key) or self._first_call(key, inputs)
        for listener in listeners:
            listener(program, inputs)
        if self._saves and _saved_tensor_hooks():
            self._saves.were_hooked = True
            return run.launch(inputs) if isinstance(run, Replayed) else run(inputs)
        return run(inputs, addresses) if isinstance(run, Replayed) else run(inputs)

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

    def _first_call(self, key: Any, inputs: list[Any]) -> tuple[Program, Callable[..., Any]]:
        start = time.perf_counter()
        described = self._described(inputs)
        program = program_for(self._module, described, self._options, inputs)
        self._options.report(program.fallbacks)
        run = program.load()
        changed = program.executable.changed_inputs
        if any(
            isinstance(x, Layout) and x.device.type == "cpu" and not x.aligned for x in described
        ):
            run = functools.partial(_on_whole_elements, run, changed)
        program.compile_seconds = time.perf_counter() - start
        if self._options.verify:
            self._verify(run, inputs)
        if self._options.graphs and program.can_be_replayed:
            num_user_outputs = self._saves.num_user_outputs if self._saves else None
            rerecords = _BACKWARD_RERECORDS if self._is_backward else 0
            run = Replayed(run, program.devices[0], changed, num_user_outputs, rerecords)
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


def _on_whole_elements(run: Callable[..., Any], changed: Sequence[int], inputs: list[Any]) -> Any:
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
            node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"))
        graph.erase_node(node)
    module.recompile()
    return constants
