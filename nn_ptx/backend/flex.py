"""`flex_attention` and its backward pass, as one operator of ours.

PyTorch has traced the user's functions to graphs on scalars. Those travel in a string, so that the
outer graph can be stored like any other, and become expressions in attention's kernels.
"""

import contextlib
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...compiler.graph import functions as f
from ...compiler.graph.buffers import View
from ...compiler.graph.expanding import expander
from ...compiler.graph.expressions import Expr, checked_index, value_of, where
from ...compiler.graph.indices import ZERO, Indices
from ...compiler.graph.nodes import Map, Symbol
from ...compiler.graph.operators.attention import Heads, ScoreFunction, Slope
from ...compiler.graph.operators.attention_gradients import Gradients
from ...compiler.graph.operators.masks import BAND, BlockLists
from ...compiler.graph.types import BOOL, S32
from .attention import fits
from .operations import DTYPES, TYPES, Site, UnsupportedError
from .operations.matmuls import heads_of
from .operations.table import lowers
from .running.host import TorchHost, as_data
from .tracing.tracer import Tracer

_NAMES = "flex_attention", "flex_attention_backward"
_SCATTER = "flex_lib.zeros_and_scatter.default"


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
    return _Function(*content) if kind == "function" else given[kind][content]


def _encoded_function(module: GraphModule) -> Any:
    """Raises `NotImplementedError` unless it calls only operators."""
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def of_node(node: Node) -> Any:
        return {"value": numbers[node]}

    steps = []
    for node in (x for x in module.graph.nodes if x.op not in ("placeholder", "output")):
        if not isinstance(node.target, torch._ops.OpOverload):
            raise NotImplementedError
        steps.append([str(node.target), *_encoded([node.args, node.kwargs], of_node)])
    return {"function": [steps, _encoded(module.graph.output_node().args[0], of_node)]}


class _Function:
    def __init__(self, steps: list[Any], results: Any) -> None:
        self._steps, self._results = steps, results

    @property
    def is_identity(self) -> bool:
        return self._results == {"value": 0}

    def __call__(self, *inputs: Any, scatters: Callable[..., Any] | None = None) -> Any:
        values = list(inputs)
        for name, *arguments in self._steps:
            args, kwargs = _decoded(arguments, {"value": values})
            own = scatters if name == _SCATTER else None
            values.append((own or operator.attrgetter(name)(torch.ops))(*args, **kwargs))
        results = _decoded(self._results, {"value": values})
        return list(results) if isinstance(results, tuple) else results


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
    return [x for x in tree_leaves(results) if isinstance(x, Tensor)]


flex_attention.register_fake(flex_attention._init_fn)


def _replace(module: GraphModule, node: Node) -> None:
    given: dict[str, list[Node]] = {"tensor": [], "number": []}

    learned = []
    if node.target.name() == _NAMES[1]:  # pyright: ignore
        gradients = zip(node.args[12], node.meta["val"][3], strict=True)  # pyright: ignore
        learned = [captured for captured, gradient in gradients if isinstance(gradient, Tensor)]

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


class _OnScalars:
    """Runs one of the user's functions on expressions."""

    def __init__(self, site: Site, function: _Function, captured: Sequence[Any]) -> None:
        self._site, self._function, self._captured = site, function, captured

    def __call__(self, *given: Expr) -> Any:
        """A captured array's gradient comes as the indices of an element, and a term for that."""
        graph, tracer = self._site.graph, Tracer(self._site.options)
        tracer.builder, origins, start = graph, graph.origins, len(graph.nodes)

        def tensor(view: View) -> Tensor:
            whole = tracer.tensor(view.buffer, DTYPES[view.type])
            return whole.as_strided(view.shape, view.strides, view.offset)

        scalars = [tensor(graph.map((), lambda _, x=x: x)) for x in given]
        captured = [tensor(x) if isinstance(x, View) else x for x in self._captured]
        try:
            with tracer:
                results = self._function(*scalars, *captured, scatters=lambda *x: x)
        except (TypeError, RuntimeError) as error:
            raise UnsupportedError(f"its function is not elementwise: {error}") from None
        nodes, graph.origins = graph.take_nodes(start), origins
        if not all(isinstance(node, Map) for node in nodes):
            raise UnsupportedError("its function is not elementwise")
        expand = expander({node.output: node for node in nodes})  # pyright: ignore

        def expression(x: Any) -> Any:
            if isinstance(x, tuple):
                shape, indices, term = x
                own = zip(map(expression, indices), shape, strict=True)
                at = tuple(expand(checked_index(*pair, wraps=True)) for pair in own)
                return at, expression(term)
            if isinstance(x, Tensor) and x.numel() != 1:
                raise UnsupportedError("its function gives more than one number for a score")
            return expand(tracer.view(x)[[0] * x.ndim]) if isinstance(x, Tensor) else x

        return [*map(expression, results)] if isinstance(results, list) else expression(results)


def _positions(pair: Indices) -> list[Expr]:
    return [value_of(index, S32) for index in pair]


def _score_function(forward: _OnScalars, joint: _OnScalars | None) -> ScoreFunction:
    def logit(score: Expr, pair: Indices) -> Expr:
        return forward(score, *_positions(pair)).to(score.type)

    def slopes(score: Expr, pair: Indices, slope: Expr) -> tuple[Expr, Sequence[Slope]]:
        assert joint
        own, *others = joint(score, *_positions(pair), slope)
        learned = [x if isinstance(x, tuple) else ((), x) for x in others if x is not None]
        own = slope * 0 if own is None else own.to(slope.type)
        return own, [(at, term.to(slope.type)) for at, term in learned]

    return ScoreFunction(logit, slopes)


def _block_lists(lists: Sequence[Any], granule: tuple[int, int], held: int) -> BlockLists | None:
    """Smaller blocks than a kernel's tiles are left to the mask's function, as in eager PyTorch."""
    if lists[0] is None or any(size % BAND or size >> 30 for size in granule):
        return None
    if lists[0].shape[2] * granule[0] < held:
        raise UnsupportedError("its block mask is too small")
    return BlockLists(granule, *lists)


def _heads(
    site: Site,
    inputs: Sequence[View],
    functions: Sequence[Any],
    mask: Any,
    scale: float,
    *rest: Any,
) -> Heads:
    _, captured, mask_captured = rest
    queries, keys, values = inputs
    if not all(all(x.shape) for x in inputs) or not fits(
        site.result, keys.shape[3], values.shape[3], len(functions) > 1
    ):
        raise UnsupportedError("its heads are empty, or too wide")
    forward, *joint = (_OnScalars(site, function, captured) for function in functions)
    allows = _OnScalars(site, mask[-1], mask_captured)
    heads = heads_of(site, inputs, None, False, scale)
    heads = heads._replace(mask_function=lambda pair: allows(*_positions(pair)).to(BOOL))
    if not functions[0].is_identity:
        heads = heads._replace(score_function=_score_function(forward, [*joint, None][0]))
    blocks = _block_lists(mask[2:6], mask[-3:-1], queries.shape[2])
    by_keys = _block_lists(mask[6:10], mask[-2:-4:-1], keys.shape[2])
    if joint and blocks and not by_keys:
        raise UnsupportedError("its block mask has no lists for the backward pass")
    return heads._replace(blocks=blocks, blocks_by_keys=by_keys, is_grouped=not blocks)


def _forward(site: Site, *arguments: Any) -> Any:
    """PyTorch's statistics are in base 2."""
    heads = _heads(site, arguments[:3], arguments[3:4], *arguments[4:])
    result, *statistics = heads.attended(site.graph, site.result.stride())
    largest, total = (x.__getitem__ if isinstance(x, View) else x for x in statistics)

    def highest(i: Indices) -> Expr:
        power = largest((*i, ZERO)) * (heads.factors[1] * f.LOG2_E)
        return where(total((*i, ZERO)).eq(0), -math.inf, power)

    return [result, lambda i: highest(i) + f.log2(total((*i, ZERO))), highest][: len(site.results)]


def _backward(site: Site, *arguments: Any) -> Any:
    graph, (result, logarithm, gradient, logarithm_gradient) = site.graph, arguments[3:7]
    heads = _heads(site, arguments[:3], arguments[7:9], *arguments[9:])
    if heads.keys.shape[0] != heads.queries.shape[0] or gradient is None:
        raise UnsupportedError("its samples share their keys, or its result has no gradient")
    shape = *logarithm.shape, 1
    largest = graph.map(shape, lambda i: logarithm[i[:3]] / (heads.factors[1] * f.LOG2_E))
    total = graph.map(shape, lambda i: (logarithm[i[:3]] > -math.inf).to(largest.type))
    learned = [(TYPES[x.dtype], tuple(x.shape)) for x in site.results[3:]]
    if learned and site.settings.deterministic:
        raise UnsupportedError("its captured tensors' gradients are added in any order")
    gradients = Gradients(heads, graph, gradient, [result, largest, total], learned)
    gradients.repeats = site.settings.deterministic
    if logarithm_gradient:
        gradients.logarithm_gradient = graph.map(
            shape, lambda i: logarithm_gradient[i[:3]] * f.LOG2_E
        )
    return gradients.all([x.stride() for x in site.results])


@lowers("ptxgym.flex_attention")
def _lowered(site: Site, tensors: Sequence[View], numbers: Sequence[int], call: str) -> Any:
    name, *arguments = _decoded(json.loads(call), {"tensor": tensors, "number": numbers})
    return (_forward if name == _NAMES[0] else _backward)(site, *arguments)
