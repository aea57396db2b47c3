"""A graph of PyTorch's operators whose sizes are expressions in symbols, as Dynamo left them."""

import dataclasses
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils._sympy.functions import FloorDiv

from ....compiler.executable.formulas import Formula
from ..operations import TYPES
from ..tracing.listing import calls_in

Size = Any  # an int, or a sympy expression
SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_VIEWS = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default
_NAMES = {
    "add": "Add",
    "mul": "Mul",
    "pow": "Pow PowByNatural FloatPow",
    "floordiv": "FloorDiv CleanDiv",
    "truediv": "IntTrueDiv FloatTrueDiv",
    "mod": "Mod PythonMod",
    "float": "ToFloat",
    "floor": "FloorToInt floor",
    "ceil": "CeilToInt ceiling",
    "trunc": "TruncToInt",
    "round": "RoundToInt",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "abs": "Abs",
    "max": "Max",
    "min": "Min",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
    "all": "And",
    "any": "Or",
    "not_": "Not",
}
_OPERATIONS = {kind: name for name, kinds in _NAMES.items() for kind in kinds.split()}


class CannotPadError(Exception):
    """An operation needs its sizes when it is compiled."""


def is_symbolic(x: Any) -> bool:
    return isinstance(x, sympy.Basic)


@functools.lru_cache(maxsize=4096)
def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is whole for any value of the symbols."""
    ratio = sympy.sympify(size) / divisor
    above, under = (ratio if ratio.is_integer else sympy.cancel(ratio)).as_numer_denom()
    return plainest(above) if under == 1 else None


@functools.lru_cache(maxsize=4096)
def _cancelled(size: Size) -> Size:
    """PyTorch leaves `s**2 // s` as it is, as when a batch has as many samples as heads."""

    def divided(above: Size, under: Size) -> Size:
        whole = exact_quotient(above, under) if under.free_symbols else None
        return FloorDiv(above, under) if whole is None else sympy.sympify(whole)

    return size.replace(FloorDiv, divided)


def plainest(x: Any) -> Size:
    """A Python number, if it is constant."""
    x = _cancelled(x.node.expr) if isinstance(x, SYMBOLIC) else x
    if not is_symbolic(x) or x.free_symbols:
        return x
    return int(x) if x.is_integer else float(x) if x.is_number else bool(x)


def formula_of(size: Size, symbols: Sequence[sympy.Symbol]) -> Formula:
    if isinstance(size, tuple):
        return "tuple", *(formula_of(item, symbols) for item in size)
    if not is_symbolic(size := plainest(size)):
        return size
    if size in symbols:
        return "symbol", symbols.index(size)
    if type(size).__name__ not in _OPERATIONS:
        raise CannotPadError(f"it needs the value of {size}")
    return _OPERATIONS[type(size).__name__], *(formula_of(part, symbols) for part in size.args)


@functools.lru_cache(maxsize=4096)
def _stride(stride: Size) -> Size:
    """PyTorch counts an empty axis as 1. Here no axis is empty."""

    def is_clamped(x: Any) -> bool:
        return type(x).__name__ == "Max" and x.args[0] == 1 and len(x.args) == 2

    return stride.replace(is_clamped, lambda x: x.args[1]) if is_symbolic(stride) else stride


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor."""

    number: int
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype
    device: torch.device
    base: "Value | None" = None  # that it is a view of

    @classmethod
    def of(cls, x: Tensor, number: int, base: "Value | None" = None) -> "Value":
        strides = tuple(_stride(plainest(stride)) for stride in x.stride())
        layout = tuple(map(plainest, x.shape)), strides, plainest(x.storage_offset())
        return cls(number, *layout, x.dtype, x.device, base)

    @property
    def varies(self) -> bool:
        return any(map(is_symbolic, (*self.shape, *self.strides)))


def changed(tree: Any, change: Callable[[Size], Size]) -> Any:
    """With a change to each expression."""

    def leaf(x: Any) -> Any:
        if not isinstance(x, Value):
            return change(x) if is_symbolic(x) else x
        shape, strides, offset, base = changed((x.shape, x.strides, x.offset, x.base), change)
        return dataclasses.replace(x, shape=shape, strides=strides, offset=offset, base=base)

    return map_aggregate(tree, leaf)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(tree, leaves.append)
    return leaves


def sizes_in(tree: Any) -> Iterator[Size]:
    """The expressions among its numbers and its tensors' shapes."""
    for leaf in leaves_of(tree):
        yield from filter(is_symbolic, leaf.shape if isinstance(leaf, Value) else [leaf])


def symbols_in(sizes: Any) -> set[sympy.Symbol]:
    return set().union(*(size.free_symbols for size in sizes if is_symbolic(size)))


@dataclasses.dataclass(frozen=True)
class Step:
    op: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    number: int = 0  # among the graph's calls

    @property
    def result(self) -> Value:
        """The first."""
        return next(x for x in leaves_of(self.results) if isinstance(x, Value))

    @functools.cached_property
    def sizes(self) -> list[Size]:
        return list(sizes_in((self.args, self.kwargs, self.results)))

    def changed(self, change: Callable[[Size], Size]) -> "Step":
        args, kwargs, results = changed((self.args, self.kwargs, self.results), change)
        return Step(self.op, args, kwargs, results, self.number)


@dataclasses.dataclass(frozen=True)
class SymbolicGraph:
    inputs: tuple[Any, ...]
    steps: tuple[Step, ...]
    outputs: Any
    conditions: tuple[Size, ...] = ()  # It computes the right thing only if they hold.
    # The largest value that Dynamo's guards let a symbol have.
    limits: Mapping[sympy.Symbol, int] = dataclasses.field(default_factory=dict)

    @property
    def unflattened(self) -> dict[Size, tuple[Size, ...]]:
        """The sizes of the first axes that its views split, each with its parts."""
        views = (x for x in self.steps if x.sizes and x.op in _VIEWS and x.args[0].shape)
        splits = ((x.args[0].shape[0], x.result.shape[:n]) for x in views for n in (2, 3))
        return {size: parts for size, parts in splits if size == math.prod(parts)}

    def changed(self, change: Callable[[Size], Size]) -> "SymbolicGraph":
        ends = self.inputs, self.outputs, self.conditions
        inputs, outputs, conditions = changed(ends, functools.cache(change))
        steps = tuple(step.changed(change) for step in self.steps)
        return SymbolicGraph(inputs, steps, outputs, conditions)


def described(tree: Any, numbers: Iterator[int], base: Value | None = None) -> Any:
    """Fake tensors become values, and PyTorch's symbolic numbers become expressions."""

    def leaf(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return plainest(x)
        if x.layout != torch.strided or x.is_nested:
            raise CannotPadError("it has a sparse or a nested tensor")
        value = Value.of(x, next(numbers), base if base and base.dtype is x.dtype else None)
        if value.varies and (x.dtype not in TYPES or 0 in value.shape):
            raise CannotPadError(f"it has an empty tensor, or one of {x.dtype}")
        return value

    return map_aggregate(tree, leaf)


def is_alias(op: Any) -> bool:
    """Whether its result lies in its first argument's memory."""
    return op.is_view or op._schema.is_mutable or op is torch.ops.aten._unsafe_view.default


def _limits(module: GraphModule) -> dict[sympy.Symbol, int]:
    examples = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    sizes = (size for x in examples for size in (x.shape if isinstance(x, Tensor) else [x]))
    first = next((size for size in sizes if isinstance(size, SYMBOLIC)), None)
    ranges = first.node.shape_env.var_to_range if first is not None else {}
    return {
        x: int(ends.upper)
        for x, ends in ranges.items()
        if ends.upper.is_Integer and ends.upper < sys.maxsize
    }


def symbolic_graph(module: GraphModule) -> SymbolicGraph:
    values: dict[Node, Any] = {}
    numbers = itertools.count()
    steps, conditions = [], []
    places = {node: number for number, node in enumerate(calls_in(module))}
    for node in module.graph.nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        example = node.meta.get("val")
        if node.op == "output":
            inputs = tuple(values[x] for x in module.graph.find_nodes(op="placeholder"))
            return SymbolicGraph(inputs, tuple(steps), args[0], tuple(conditions), _limits(module))
        if node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif node.target is torch.ops.aten._assert_scalar.default:
            conditions.append(args[0])
        elif "val" not in node.meta and node.users:
            raise CannotPadError(f"the sizes of {node} are unknown")
        elif node.op == "placeholder" or isinstance(example, SYMBOLIC | int | float):
            values[node] = described(example, numbers)
        elif isinstance(node.target, torch._ops.OpOverload):
            base = args[0] if is_alias(node.target) and isinstance(args[0], Value) else None
            values[node] = described(example, numbers, base and (base.base or base))
            steps.append(Step(node.target, args, kwargs, values[node], places[node]))
        else:
            raise CannotPadError(f"{node.target} is no operator")
    raise AssertionError("a graph ends with its output")
