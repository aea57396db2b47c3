"""The table of operators that the compiler knows, and what a rule for one is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table

from ....compiler.graph import types
from ....compiler.graph.buffers import View
from ....compiler.graph.builder import Body, GraphBuilder
from ....compiler.graph.expressions import TRUE, Expr, constant
from ....compiler.graph.indices import Index, dense_strides, linearize
from ....compiler.graph.padding import Padding
from ....compiler.graph.types import Type
from ..options import Options
from ..settings import Settings

TYPES: dict[torch.dtype, Type] = {torch.bool: types.BOOL, torch.bfloat16: types.BF16}
TYPES |= {getattr(torch, f"float{n}"): Type[f"F{n}"] for n in (16, 32, 64)}
TYPES |= {getattr(torch, f"int{n}"): Type[f"S{n}"] for n in (8, 16, 32, 64)}
TYPES |= {getattr(torch, f"uint{n}"): Type[f"U{n}"] for n in (8, 16, 32)}
DTYPES = {type: dtype for dtype, type in TYPES.items()}

# By an operator's name, as in "add" or "max.dim". A rule builds nodes from views, and a composite
# is written in PyTorch.
RULES: dict[str, Callable[..., Any]] = {}
COMPOSITES: dict[str, Callable[..., Any]] = {}


NAMESPACES = {"aten": "", "prims": "prims.", "ptxgym": "ptxgym."}  # with their rules' prefixes


def looked_up(table: dict[str, Callable[..., Any]], op: Any) -> Callable[..., Any] | None:
    if (prefix := NAMESPACES.get(op.namespace)) is None:
        return None
    return table.get(prefix + op.__name__) or table.get(prefix + op.overloadpacket.__name__)


def rule_of(op: Any) -> Callable[..., Any] | None:
    return looked_up(RULES, op)


def decomposition_of(op: Any) -> Callable[..., Any]:
    """Ours, or else PyTorch's. It gives `NotImplemented` if there is none."""
    steps = looked_up(COMPOSITES, op) or getattr(op, "impl_aten", None)
    return steps or decomposition_table.get(op) or op.decompose


class UnsupportedError(NotImplementedError):
    """An operation that the compiler leaves to PyTorch."""


def registering(table: dict[str, Any], names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


def lowers(names: str) -> Callable[[Any], Any]:
    return registering(RULES, names)


def composes(names: str) -> Callable[[Any], Any]:
    return registering(COMPOSITES, names)


class RuntimeNumber:
    """A number that PyTorch's fake operator can take, and for which a rule gets the `value`."""

    value: Expr

    @staticmethod
    def of(example: float, value: Expr) -> "RuntimeNumber":
        number = _RuntimeFloat(example) if isinstance(example, float) else _RuntimeInt(example)
        number.value = value
        return number


class _RuntimeInt(RuntimeNumber, int): ...


class _RuntimeFloat(RuntimeNumber, float): ...


@dataclass
class Site:
    """One use of an operator. A rule returns a view, or a function of indices, for each result."""

    graph: GraphBuilder
    given: Sequence[Any]  # the arguments, as fake tensors
    results: Any  # likewise
    options: Options
    settings: Settings
    call: Callable[..., View]  # runs one of the backend's own functions
    padding: Padding | None = None  # of the space that the rule goes through, if its sizes vary

    @property
    def result(self) -> torch.Tensor:
        """The first."""
        results = self.results if isinstance(self.results, list | tuple) else [self.results]
        return next(x for x in results if x is not None)

    @property
    def type(self) -> Type:
        return TYPES[self.result.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.shape)

    def exists(self, indices: Sequence[Index]) -> Expr:
        """Whether a point of that space is no padding."""
        return self.padding.holds(indices) if self.padding else TRUE

    def position(self, indices: Sequence[Index]) -> Index:
        """Of one of the result's elements, as if it were dense and had no padding."""
        if self.padding:
            return self.padding.position(indices)
        return linearize(indices, dense_strides(self.shape))

    def map(self, body: Body, type: Type | None = None) -> View:
        """With the result's shape and strides."""
        type = type or self.type
        return self.graph.map(self.shape, lambda i: body(i).to(type), self.result.stride())


def element(x: Any, indices: Sequence[Any], type: Type) -> Expr:
    """`x` is a view, an expression or a number."""
    if isinstance(x, Expr):
        return x.to(type)
    return x[indices].to(type) if isinstance(x, View) else constant(x, type)


def axes_of(x: View, dims: int | Sequence[int] | None) -> list[int]:
    """None and an empty list mean all."""
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return sorted(dim % len(x.shape) for dim in dims if x.shape)
