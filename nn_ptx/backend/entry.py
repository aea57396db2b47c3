"""The backend that `torch.compile` calls. Kernels are made on the first call with each layout."""

import functools
import itertools
import math
import operator
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from ..tensors import without_collection
from .accuracy import copies, verified
from .attention import traced_whole
from .options import Options
from .programs import Program, program_for
from .replaying import Replayed
from .tracing import Layout

Tensor = torch.Tensor
_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# Whole, these would keep log-probabilities of twice the logits' size for the backward pass.
_LOSSES = ["_log_softmax", "_log_softmax_backward_data", "nll_loss_forward", "nll_loss_backward"]
_RECOMPUTED = get_decompositions([getattr(torch.ops.aten, x) for x in (*_LOSSES, "detach")])
Listener = Callable[[Program, Sequence[Any]], None]
listeners: list[Listener] = []  # Each hears of every call, with its inputs.


class Compiled:
    """A graph of operators. Unless its layouts are `fixed`, it looks at them in each call.

    `shown` and `patience` are those of `Replayed`. It may overwrite the inputs that are `spare`.
    """

    def __init__(
        self,
        module: GraphModule,
        options: Options,
        fixed: bool,
        shown: int | None = None,
        patience: int = 0,
        spare: Sequence[int] = (),
    ) -> None:
        self._shown, self._patience, self._spare = shown, patience, spare
        self._constants = _constants_as_inputs(module)
        self._module, self._options, self._fixed = module, options, fixed
        self._known: dict[Any, tuple[Program, Callable[..., Any]]] = {}
        # It takes a list. PyTorch's wrappers copy only an instance's attributes.
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        inputs += self._constants
        addresses = [*map(Tensor.data_ptr, inputs)] if self._fixed else None
        if addresses is not None:
            is_aligned = math.gcd(16, *addresses) == 16  # as is usual
            key = is_aligned or tuple([x % 16 == 0 for x in addresses])
        else:
            key = tuple([_signature(x) for x in inputs])
        program, run = self._known.get(key) or self._first_call(key, inputs)
        for listener in listeners:
            listener(program, inputs)
        return run(inputs, addresses) if isinstance(run, Replayed) else run(inputs)

    def _first_call(self, key: Any, inputs: list[Any]) -> tuple[Program, Callable[..., Any]]:
        described = [
            Layout.of(x, x.data_ptr() % 16 == 0) if isinstance(x, Tensor) else x for x in inputs
        ]
        owners = Counter(x.untyped_storage().data_ptr() for x in inputs if isinstance(x, Tensor))
        for n in self._spare:
            if isinstance(x := inputs[n], Tensor) and owners[x.untyped_storage().data_ptr()] == 1:
                described[n] = described[n]._replace(is_spare=True)
        start, program = (
            time.perf_counter(),
            program_for(self._module, described, self._options, inputs),
        )
        self._options.report(program.fallbacks)
        run = program.load()
        if any(
            isinstance(x, Layout) and x.device.type == "cpu" and not x.aligned for x in described
        ):
            run = functools.partial(_on_whole_elements, run, program.changed)
        program.compile_seconds = time.perf_counter() - start
        if self._options.verify:
            verified(self._module, run, inputs, self._options.atol)
        if self._options.graphs and program.can_be_replayed:
            run = Replayed(run, program.devices[0], program.changed, self._shown, self._patience)
        self._known[key] = program, run
        return program, run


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
    return (x.shape, x.stride(), x.data_ptr() % 16 == 0) if isinstance(x, Tensor) else repr(x)


def _constants_as_inputs(module: GraphModule) -> list[Any]:
    graph, constants = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        constants.append(operator.attrgetter(str(node.target))(module))
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"))
        graph.erase_node(node)
    module.recompile()
    return constants


def _unplannable(node: Node) -> str:
    """Why an operation cannot be traced with fake tensors, if it cannot."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "it runs another graph, or has an effect"
    by_data = _BY_DATA.intersection(getattr(node.target, "tags", ()))
    if (
        node.meta.get("unbacked_bindings")
        or by_data
        and node.target is not torch.ops.aten.index.Tensor
    ):
        return "its result's size, or a number that it gives, depends on the data"
    values = [
        x.meta.get("val") for x in (node, *node.all_input_nodes) if node.op == "call_function"
    ]
    if any(
        isinstance(x, Tensor) and (x.layout != torch.strided or x.is_neg() or x.is_conj())
        for x in values
    ):
        return "it has a sparse tensor, or a lazily negated one"
    return ""


def _in_pieces(module: GraphModule, options: Options) -> Callable[..., Any]:
    """Compiles the stretches between the operations that cannot be planned."""
    left: dict[Node, str] = {}
    for node in module.graph.nodes:
        unpacks = node.target is operator.getitem and node.args[0] in left
        if reason := _unplannable(node) or "it unpacks" * unpacks:
            left[node] = reason
    found = [(_name(x), why) for x, why in left.items() if x.target is not operator.getitem]
    options.report(found)

    def kind(node: Node) -> int:
        return 0 if node in left else 1 + (node.target is torch.ops.aten.copy_.default)

    calls = (x for x in module.graph.nodes if x.op == "call_function")
    runs = [list(nodes) for _, nodes in itertools.groupby(calls, kind)]
    numbers = {node: number for number, nodes in enumerate(runs) for node in nodes}
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for number, nodes in enumerate(runs):
        if nodes[0] not in left:
            setattr(whole, f"submod_{number}", _piece(getattr(whole, f"submod_{number}"), options))

    def run(inputs: list[Any]) -> Any:
        for listener in listeners:
            listener(Program("", [], found), ())
        return whole(*inputs)

    run._boxed_call = True  # pyright: ignore[reportFunctionMemberAccess]
    return run


def _name(node: Node) -> str:
    target = node.args[1] if str(node.target) == "with_effects" else node.target
    return str(getattr(target, "overloadpacket", target))


def _piece(module: GraphModule, options: Options) -> torch.nn.Module:
    output = module.graph.output_node()
    single = not isinstance(output.args[0], list | tuple)
    output.args = ((output.args[0],),) if single else output.args
    compiled, piece = Compiled(module, options, fixed=False), torch.nn.Module()
    piece.forward = lambda *inputs: compiled(list(inputs))[0 if single else slice(None)]
    return piece


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend "ptxgym". `options` are the fields of `Options`."""
    if mode not in (None, "default", "reduce-overhead"):
        raise ValueError(f"the ptxgym backend has no mode {mode!r}: use default or reduce-overhead")
    settings = Options.of({"graphs": mode == "reduce-overhead", **(options or {})})

    def compiler(module: GraphModule, inputs: Sequence[Any], is_backward: bool = False) -> Any:
        if any(map(_unplannable, module.graph.nodes)):
            return _in_pieces(module, settings)
        about = getattr(TracingContext.try_get(), "fw_metadata", None)
        if is_backward:  # It reads what a graph lends, and that may be recorded once or twice.
            spare = (about and about.bw_donated_idxs) or ()
            return Compiled(module, settings, fixed=False, patience=2, spare=spare)
        plain = (isinstance(x, Tensor) and not x._has_symbolic_sizes_strides for x in inputs)  # pyright: ignore[reportAttributeAccessIssue]
        return Compiled(module, settings, all(plain), about.num_forward if about else None)

    trains = any(getattr(x, "requires_grad", False) for x in example_inputs)
    trains &= torch.is_grad_enabled()
    backend = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=lambda module, inputs: compiler(module, inputs, is_backward=True),
        decompositions=dict(_RECOMPUTED) if trains else {},
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    with traced_whole(settings.strict), without_collection():
        return backend(graph, example_inputs)
