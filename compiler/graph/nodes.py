"""A graph: nodes that each fill one array, and views through which later nodes read them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .expressions import TRUE, Expr, apply, constant, identity
from .indices import ZERO, Index, Indices, Variable, delinearize, dense_strides, linearize
from .terms import substitution, walk
from .types import F32, F64, Type

INPUT, MAP, REDUCE, SCAN = "input", "map", "reduce", "scan"
SCATTER, WRITE, CALL, RESULT = "scatter", "write", "call", "result"
PRODUCT, ATTENTION, FUSED, PART, EXPORT = "product", "attention", "fused", "part", "export"
UNROLLED_TERMS = 9  # A reduction of no more is written out, and fuses as a map does.
_TINY = 1024  # terms in all

Shape = tuple[int, ...]
Body = Callable[[Indices], Expr]
# For one point of a scatter: where to put a value, the value, and whether to.
Update = Callable[[Indices], tuple[Sequence[Index], Expr, Expr]]


def variables_of(shape: Sequence[int]) -> tuple[Variable, ...]:
    return tuple(Variable(f"i{axis}", size) for axis, size in enumerate(shape))


def indices_of(shape: Sequence[int]) -> Indices:
    return tuple(x.index for x in variables_of(shape))


def storage_size_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last."""
    return linearize([size - 1 for size in shape], strides, 1).constant * all(shape)


@dataclass(eq=False)
class Node:
    """For each point of `space`, a `body` gives a value, and `place` its offset in the array.

    - A map stores it. A reduction combines the values along `axes` by `op`, and a scan does so for
      each prefix of its one axis.
    - A scatter changes the array `base`, where `guard` holds, and a write changes the input `base`.
    - A call runs other code, whose arrays are the results that have it as their `base`.
    - A matmul is described in matmuls.py, and attention in attention.py. Planning makes each a
      fused node, which is one kernel. Its arrays are the parts that have it as their `base`.
    - Within a matmul's kernel, an export stores a block's share of `base`, where `guard` holds.
    """

    rank: int
    kind: str
    type: Type
    device: str
    origins: tuple[str, ...]  # the caller's operations that it does
    shape: Shape = ()
    strides: Shape = ()
    space: Shape = ()
    body: Expr = TRUE
    place: Index = ZERO
    guard: Expr = TRUE
    op: str = ""
    axes: Shape = ()
    base: Node | None = None
    views: tuple[View, ...] = ()  # that a call reads
    detail: Any = None  # the caller's, of an input, a call or a result
    aligned: bool = True  # to 16 bytes
    helps: Any = None  # what was tiled, if the node exists only because of that tiling

    @functools.cached_property
    def storage_size(self) -> int:
        return storage_size_of(self.shape, self.strides)

    @property
    def view(self) -> View:
        return View(self, self.shape, self.strides)

    @property
    def memory(self) -> Node:
        """The node that owns its array."""
        return self.base.memory if self.base and self.kind in (SCATTER, WRITE, EXPORT) else self

    @property
    def changes_an_input(self) -> bool:
        return self.kind != INPUT and self.memory.kind == INPUT

    @property
    def terms(self) -> list[Any]:
        return walk(self.body, self.place, self.guard)

    def __repr__(self) -> str:
        return f"{'x' if self.kind == INPUT else 't'}{self.rank}"


@dataclass(frozen=True)
class View:
    node: Node
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def type(self) -> Type:
        return self.node.type

    @property
    def rank(self) -> int:
        return hash((self.node.rank, self.shape, self.strides, self.offset))

    @property
    def is_whole(self) -> bool:
        return (
            not self.offset and storage_size_of(self.shape, self.strides) == self.node.storage_size
        )

    def __getitem__(self, indices: Sequence[Index | int]) -> Expr:
        """Broadcasts: extra indices in front are dropped, as are those of axes of size 1."""
        if not all(self.shape):
            return constant(0, self.type)
        own = zip(indices[len(indices) - len(self.shape) :], self.shape, strict=True)
        return Expr("read", self.type, self, tuple(ZERO + x if n > 1 else ZERO for x, n in own))

    def in_node(self, indices: Indices) -> Indices:
        """The node's own indices of an element. They simplify best before any padding is in."""
        offset = linearize(indices_of(self.shape), self.strides, self.offset)
        change = substitution(dict(zip(variables_of(self.shape), indices, strict=True)))
        return tuple(map(change, delinearize(offset, self.node.shape, self.node.strides)))

    def __repr__(self) -> str:
        return repr(self.node)


@dataclass
class Graph:
    """Nodes in an order in which they can run. New ones get the current `device` and `origin`."""

    nodes: list[Node] = field(default_factory=list)
    device: str = "cpu"
    origin: str = ""

    def add(self, kind: str, type: Type, **fields: Any) -> Node:
        self.nodes.append(Node(len(self.nodes), kind, type, self.device, (self.origin,), **fields))
        return self.nodes[-1]

    def _computed(
        self, kind: str, space: Shape, body: Expr, shape: Shape, strides: Shape | None, **more: Any
    ) -> View:
        strides = dense_strides(shape) if strides is None else strides
        place = linearize(indices_of(shape), strides)
        layout = {"shape": shape, "strides": strides, "place": place}
        return self.add(kind, body.type, space=space, body=body, **layout, **more).view

    def map(self, shape: Sequence[int], body: Body, strides: Shape | None = None) -> View:
        shape = tuple(shape)
        return self._computed(MAP, shape, body(indices_of(shape)), shape, strides)

    def shared(self, made: View) -> View:
        """The first node that computes the same as a new one."""

        def key(x: Node) -> tuple[Any, ...]:
            return x.body, x.kind, x.op, x.space, x.axes, x.place, x.device

        return next(x for x in self.nodes if key(x) == key(made.node)).view

    def empty(self, shape: Shape, type: Type) -> View:
        """For a scatter that writes every element."""
        return self._computed(MAP, (0,), identity("add", type), shape, None)

    def reduce(
        self,
        op: str,
        space: Sequence[int],
        axes: Collection[int],
        body: Body,
        unrolled: int = UNROLLED_TERMS,
    ) -> View:
        """The result keeps the axes, with size 1, and has the type of the body's registers."""
        space, value = tuple(space), body(indices_of(space))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(space))
        lengths = [space[axis] for axis in axes]
        if not all(lengths):
            return self.map(shape, lambda _: identity(op, value.type).widened)
        if math.prod(lengths) > unrolled:
            axes = tuple(sorted(axes))
            return self._computed(REDUCE, space, value.widened, shape, None, op=op, axes=axes)
        reduced = [variables_of(space)[axis] for axis in axes]
        points = (delinearize(ZERO + n, lengths) for n in range(math.prod(lengths)))
        terms = (substitution(dict(zip(reduced, x, strict=True)))(value.widened) for x in points)
        # In so little work the wider sum costs nothing, and its order no longer shows.
        is_tiny = op == "add" and value.type.compute_type is F32 and math.prod(space) <= _TINY
        wide = [x.to(F64) if is_tiny else x for x in terms]
        return self.map(shape, lambda _: _in_pairs(op, wide).to(value.type.compute_type))

    def scan(self, op: str, space: Sequence[int], axis: int, body: Body) -> View:
        space, value = tuple(space), body(indices_of(space)).widened
        if not space or space[axis] <= 1:
            return self.map(space, lambda _: value)
        return self._computed(SCAN, space, value, space, None, op=op, axes=(axis,))

    def scatter(self, op: str, start: View, space: Sequence[int], update: Update) -> View:
        """No `op` overwrites. `start` is a map of the caller's own, which nothing else may read."""
        target, value, guard = update(indices_of(space))
        fields = {"space": tuple(space), "body": value, "guard": guard, "base": start.node}
        layout = {"shape": start.shape, "strides": start.strides}
        place = linearize(
            target, start.strides or [1] * len(target)
        )  # A scalar's index is checked too.
        return self.add(SCATTER, start.type, op=op, place=place, **layout, **fields).view

    def write(self, target: View, source: View) -> None:
        """Changes an input, after all that reads it."""
        indices = indices_of(target.shape)
        value = self.map(target.shape, lambda x: source[x].to(target.type), _like(target))
        place = linearize(indices, target.strides, target.offset)
        fields = {"space": target.shape, "body": value[indices], "place": place}
        self.add(WRITE, target.type, base=target.node, **fields)

    def __str__(self) -> str:
        return "\n".join(map(_described, self.nodes))


def _in_pairs(op: str, terms: list[Expr]) -> Expr:
    """A tree loses less to rounding than a chain does."""
    half = len(terms) // 2
    return apply(op, _in_pairs(op, terms[:half]), _in_pairs(op, terms[half:])) if half else terms[0]


def _like(view: View) -> Shape:
    order = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
    return dense_strides(view.shape, order)


def permuted(view: View, order: Sequence[int]) -> View:
    shape, strides = (tuple(x[axis] for axis in order) for x in (view.shape, view.strides))
    return replace(view, shape=shape, strides=strides)


def _described(node: Node) -> str:
    head = f"{node} {node.type.name}{list(node.shape)} = {node.kind} {node.op}".strip()
    along = f" along {list(node.axes)}" * bool(node.axes)
    return f"{head}{along}{f' {node.body}' * (node.body is not TRUE)}  # {', '.join(node.origins)}"
