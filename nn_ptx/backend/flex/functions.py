"""Turns the user's functions of a score, or of a pair of lines, into expressions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....compiler.graph.buffers import View
from ....compiler.graph.expanding import expander
from ....compiler.graph.expressions import Expr, checked_index, value_of, where
from ....compiler.graph.indices import ZERO
from ....compiler.graph.nodes import Map
from ....compiler.graph.padding import Digit
from ....compiler.graph.types import S64
from ..operations import DTYPES, RuntimeNumber, Site, UnsupportedError, rule_of
from ..tracing.tracer import Tracer
from .calls import Function

aten = torch.ops.aten
_SCATTER = "flex_lib.zeros_and_scatter.default"


class Array(NamedTuple):
    """One of the operator's tensors, and how much of each of its axes is in use."""

    view: View
    digits: Sequence[Digit]


def _in_use(index: Expr, digit: Digit) -> Expr:
    """A negative index counts from the end of what is in use. One past that lies past the room."""
    if digit.extent is ZERO + digit.room:
        return index
    index = index.widened
    size = value_of(digit.extent, index.type)
    index = where(index < 0, index + size, index)
    return where((index >= 0) & (index < size), index, digit.room)


class _Scattered(NamedTuple):
    """What a pair adds to a captured array's gradient."""

    indices: Sequence[Tensor]
    term: Tensor


class _Run:
    """Of one function, once. It follows the tensors that have padding."""

    def __init__(self, site: Site) -> None:
        self._graph, self.tracer = site.graph, Tracer(site.options)
        self.tracer.builder = site.graph
        self._padded: dict[int, tuple[Tensor, Sequence[Digit]]] = {}  # by the tensor's id

    def _tensor(self, view: View) -> Tensor:
        whole = self.tracer.tensor(view.buffer, DTYPES[view.type])
        return whole.as_strided(view.shape, view.strides, view.offset)

    def scalar(self, value: Expr) -> Tensor:
        return self._tensor(self._graph.map((), lambda _: value))

    def captured(self, x: Array | Expr | int) -> Any:
        if isinstance(x, Array):
            return self._noted(self._tensor(x.view), x.digits)
        return RuntimeNumber.of(1, x) if isinstance(x, Expr) else x

    def _noted(self, tensor: Tensor, digits: Sequence[Digit]) -> Tensor:
        if any(digit.extent is not ZERO + digit.room for digit in digits):
            self._padded[id(tensor)] = tensor, digits
        return tensor

    def __call__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if str(op) == _SCATTER:
            return _Scattered(*args[1:])
        given = tree_leaves((args, kwargs))
        if any(id(x) in self._padded for x in given):
            return self._on_padded(op, *args)
        if not any(isinstance(x, RuntimeNumber) for x in given):
            with self.tracer:
                return op(*args, **kwargs)
        if not isinstance(op, torch._ops.OpOverload):
            numbers = [self.scalar(x.value) if isinstance(x, RuntimeNumber) else x for x in args]
            return RuntimeNumber.of(1, self.tracer.view(self(op, numbers, {}))[()])
        if not rule_of(op):
            raise UnsupportedError(f"{op} needs its numbers' values")
        return self.tracer.__torch_dispatch__(op, (), args, kwargs)

    def _on_padded(self, op: Any, x: Tensor, *rest: Any) -> Any:
        """Any operator but these might read the padding."""
        digits: Sequence[Digit] = self._padded[id(x)][1] if id(x) in self._padded else []
        if op is aten.sym_size.int:
            return RuntimeNumber.of(1, value_of(digits[rest[0]].extent, S64))
        if op is aten.select.int and rest[0] == 0 and type(rest[1]) is int and rest[1] >= 0:
            return self._noted(self._tensor(self.tracer.view(x))[rest[1]], digits[1:])
        indices: Any = rest[0] if op is aten.index.Tensor else [None]
        if not all(isinstance(index, Tensor) and not index.ndim for index in indices):
            raise UnsupportedError(f"{op} takes a tensor whose sizes vary")
        pairs = zip(indices, digits, strict=False)
        indices = [self.scalar(_in_use(self.tracer.view(index)[()], own)) for index, own in pairs]
        with self.tracer:
            return self._noted(op(x, indices), digits[len(indices) :])


class OnScalars:
    """Runs one of the user's functions on expressions."""

    def __init__(self, site: Site, function: Function, captured: Sequence[Any]) -> None:
        self._site, self._function, self.captured = site, function, captured

    def __call__(self, *given: Expr) -> Any:
        """A captured array's gradient comes as the indices of an element, and a term for that."""
        graph, run = self._site.graph, _Run(self._site)
        origins, start = graph.origins, len(graph.nodes)
        inputs = *map(run.scalar, given), *map(run.captured, self.captured)
        try:
            results = self._function(*inputs, run=run)
        except (TypeError, RuntimeError) as error:
            raise UnsupportedError(f"its function is not elementwise: {error}") from None
        nodes, graph.origins = graph.take_nodes(start), origins
        if not all(isinstance(node, Map) for node in nodes):
            raise UnsupportedError("its function is not elementwise")
        expand = expander({node.output: node for node in nodes})  # pyright: ignore

        def expression(x: Any, learned: Any = None) -> Any:
            if isinstance(x, _Scattered):
                own = zip(map(expression, x.indices), learned.digits, strict=True)
                at = (checked_index(_in_use(i, digit), digit.room, wraps=True) for i, digit in own)
                return tuple(map(expand, at)), expression(x.term)
            if isinstance(x, Tensor) and x.numel() != 1:
                raise UnsupportedError("its function gives more than one number for a score")
            return expand(run.tracer.view(x)[[0] * x.ndim]) if isinstance(x, Tensor) else x

        if not isinstance(results, list):
            return expression(results)
        others = [None] * (len(results) - len(self.captured))  # the score, and its pair
        return [*map(expression, results, [*others, *self.captured])]
