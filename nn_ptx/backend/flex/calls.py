"""`flex_attention` and its backward pass, as one operator of ours.

PyTorch has traced the user's functions to graphs on scalars. Those travel in a string, so that the
outer graph can be stored like any other.
"""

import contextlib
import itertools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ....compiler.graph.nodes import Symbol
from ..running.host import TorchHost, as_data

_NAMES = "flex_attention", "flex_attention_backward"
# On the sizes and the integers that a function captures, once those vary.
_ARITHMETIC = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    operator.neg,
)
Run = Callable[[Any, Sequence[Any], dict[str, Any]], Any]  # an operator, with its arguments


def _encoded(value: Any, of_node: Callable[[Node], Any]) -> Any:
    if isinstance(value, Node):
        return of_node(value)
    if isinstance(value, list | tuple):
        return [_encoded(item, of_node) for item in value]
    if isinstance(value, dict):
        return {"keywords": {name: _encoded(item, of_node) for name, item in value.items()}}
    data = as_data(value)
    return {"symbol": [data.kind, data.name]} if isinstance(data, Symbol) else data


def _decoded(value: Any, given: dict[str, Sequence[Any]]) -> Any:
    """`given` has the lists that a dictionary with one number may point into."""
    if isinstance(value, list):
        return tuple(_decoded(item, given) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "keywords":
        return {name: _decoded(item, given) for name, item in content.items()}
    if kind == "symbol":
        return TorchHost().value_of(Symbol(*content))
    if kind == "learned":  # PyTorch's operator gives a gradient only for what asks for one.
        tensor = given["tensor"][content]
        return tensor.detach().requires_grad_() if isinstance(tensor, Tensor) else tensor
    return Function(*content) if kind == "function" else given[kind][content]


def _encoded_function(module: GraphModule) -> Any:
    """Raises `NotImplementedError` unless it calls only operators."""
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def of_node(node: Node) -> Any:
        return {"value": numbers[node]}

    steps = []
    for node in (x for x in module.graph.nodes if x.op not in ("placeholder", "output")):
        if isinstance(node.target, torch._ops.OpOverload):
            name = str(node.target)
        elif node.target in _ARITHMETIC and isinstance(node.meta.get("val"), SymInt | int):
            name = node.target.__name__
        else:
            raise NotImplementedError
        steps.append([name, *_encoded([node.args, node.kwargs], of_node)])
    return {"function": [steps, _encoded(module.graph.output_node().args[0], of_node)]}


class Function:
    def __init__(self, steps: list[Any], results: Any) -> None:
        self._steps, self._results = steps, results

    @property
    def is_identity(self) -> bool:
        return self._results == {"value": 0}

    def gives(self, count: int) -> list[bool]:
        """Says for each of its last results whether it is anything but None."""
        return [x is not None for x in self._results[len(self._results) - count :]]

    def __call__(self, *inputs: Any, run: Run | None = None) -> Any:
        values = list(inputs)
        for name, *arguments in self._steps:
            args, kwargs = _decoded(arguments, {"value": values})
            op = operator.attrgetter(name)(torch.ops if "." in name else operator)
            values.append(run(op, args, kwargs) if run else op(*args, **kwargs))
        results = _decoded(self._results, {"value": values})
        return list(results) if isinstance(results, tuple) else results


class Arguments(NamedTuple):
    """Of either pass. Only a backward pass has `saved`, and a second function."""

    heads: Sequence[Any]  # the queries, the keys and the values
    saved: Sequence[Any]  # the result, its logarithms, and the gradients of those two
    functions: Sequence[Function]  # of a score, and of its gradient
    lists: Sequence[Any]  # four of keys for each block of queries, and four the other way round
    granule: tuple[Any, Any]  # the queries and the keys of a block
    mask_function: Function
    scale: float
    captured: Sequence[Any]  # by the score's functions
    mask_captured: Sequence[Any]

    @classmethod
    def of(cls, tensors: Sequence[Any], numbers: Sequence[Any], call: str) -> "Arguments":
        name, *given = _decoded(json.loads(call), {"tensor": tensors, "number": numbers})
        *given, mask, scale, _, captured, mask_captured = given
        first_function = 3 if name == _NAMES[0] else 7
        inputs = given[:3], given[3:first_function], given[first_function:]
        return cls(*inputs, mask[2:10], mask[-3:-1], mask[-1], scale, captured, mask_captured)


@contextlib.contextmanager
def _with_vmap() -> Iterator[None]:
    """PyTorch's operator needs it, and the dispatch modes of `verify` turn it off."""
    with contextlib.ExitStack() as stack:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = getattr(torch._C.DispatchKey, f"FuncTorch{name}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


@torch.library.custom_op("ptxgym::flex_attention", mutates_args=())
def flex_attention(tensors: list[Tensor], numbers: list[int], call: str) -> list[Tensor]:
    """The results of PyTorch's operator that are tensors. Only `verify` computes with this body."""
    name, *arguments = _decoded(json.loads(call), {"tensor": tensors, "number": numbers})
    with torch.no_grad(), _with_vmap():
        results = getattr(torch.ops.higher_order, name)(*arguments)
    if name == _NAMES[1]:  # The fake operator gives each captured tensor a gradient.
        pairs = (
            (x, y) for x, y in zip(arguments[12], results[3], strict=True) if torch.is_tensor(x)
        )
        results = *results[:3], *(x.new_zeros(x.shape) if y is None else y for x, y in pairs)
    return [x for x in tree_leaves(results) if isinstance(x, Tensor)]


flex_attention.register_fake(flex_attention._init_fn)


def _replace(module: GraphModule, node: Node) -> None:
    given: dict[str, list[Node]] = {"tensor": [], "number": []}

    learned = []
    if node.target.name() == _NAMES[1]:  # pyright: ignore
        joint = operator.attrgetter(node.args[8].target)(module)  # pyright: ignore
        gradients = joint.graph.output_node().args[0][5:]  # after those of the score and its pair
        learned = list(itertools.compress(node.args[12], gradients))  # pyright: ignore

    def of_node(argument: Node) -> Any:
        value = argument.meta.get("val")
        if argument.op == "get_attr":
            value = operator.attrgetter(str(argument.target))(module)
        if isinstance(value, GraphModule):
            return _encoded_function(value)
        if not isinstance(value, Tensor | SymInt | int):
            raise NotImplementedError
        kind = "tensor" if isinstance(value, Tensor) else "number"
        given[kind].append(argument)
        return {"learned" if argument in learned else kind: len(given[kind]) - 1}

    call = json.dumps([node.target.name(), *_encoded(node.args, of_node)])  # pyright: ignore
    results = [x for x in tree_leaves(node.meta["val"]) if isinstance(x, Tensor)]
    with module.graph.inserting_before(node):
        ours = module.graph.call_function(flex_attention._opoverload, (*given.values(), call))
    ours.meta = node.meta | {"val": results}

    def redirect(whole: Node, value: Any) -> None:
        for part in [*whole.users]:
            own = value[part.args[1]]
            if isinstance(own, Tensor):
                part.args = ours, [result is own for result in results].index(True)
            else:
                redirect(part, own)
                module.graph.erase_node(part)

    redirect(node, node.meta["val"])
    functions = [x for x in node.all_input_nodes if x.op == "get_attr"]
    module.graph.erase_node(node)
    for unused in (x for x in functions if not x.users):
        module.graph.erase_node(unused)


def take_flex_attention(module: GraphModule) -> None:
    """Puts our operator in the place of PyTorch's, wherever it can describe the call."""
    for node in [*module.graph.nodes]:
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _NAMES:
            try:
                _replace(module, node)
            except NotImplementedError:
                continue
            module.recompile()
