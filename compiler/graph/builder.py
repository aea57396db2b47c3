"""Builds a graph, one node after another."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from .buffers import Buffer, Shape, View, indices_of, placed_at, variables_of
from .expressions import Expr, apply, identity
from .graph import Graph
from .indices import ZERO, Index, Indices, delinearize, dense_strides, linearize
from .nodes import Empty, Loop, Map, Matmul, Node, Origin, Reduce, Scan, Scatter, Write
from .problems import PRECISIONS, Contraction
from .types import F32, F64, Type

UNROLLED_TERMS = 9  # A reduction of no more is written out, and fuses as a map does.
_TINY = 1024  # terms in all
Body = Callable[[Indices], Expr]
# For one point of a scatter: where to put a value, the value, and whether to.
Update = Callable[[Indices], tuple[Sequence[Index], Expr, Expr]]
_Node = TypeVar("_Node", bound=Node)


class GraphBuilder:
    """New nodes get its current `device`, `origins` and `serves`."""

    def __init__(self, next_id: int = 0) -> None:
        self.nodes: list[Node] = []
        self.next_id, self.num_inputs = next_id, 0
        self.device = "cpu"
        self.origins: tuple[Origin, ...] = ()
        self.serves: object = None
        self.producers: dict[Buffer, Node] = {}
        self._shared: dict[Any, View] = {}

    def follow(self, node: Node, serves: object) -> None:
        """From now on, it makes nodes that do a part of this one's work."""
        self.device, self.origins, self.serves = node.device, node.origins, serves

    def finish(self, outputs: Iterable[Any]) -> Graph:
        return Graph(tuple(self.nodes), tuple(outputs), self.num_inputs)

    def take_nodes(self, start: int = 0) -> list[Node]:
        """Removes those from a position on, and returns them."""
        taken = self.nodes[start:]
        del self.nodes[start:]
        self._shared.clear()
        return taken

    def buffer(
        self, type: Type, shape: Sequence[int], strides: Shape | None = None, **more: Any
    ) -> Buffer:
        self.next_id += 1
        strides = dense_strides(shape) if strides is None else strides
        more.setdefault("device", self.device)
        return Buffer(self.next_id - 1, type, tuple(shape), strides, **more)

    def input(self, type: Type, shape: Shape, strides: Shape | None = None) -> View:
        self.num_inputs += 1
        return self.buffer(type, shape, strides, position=self.num_inputs - 1).view

    def argument(self, type: Type) -> Buffer:
        """A further input, which is a number."""
        self.num_inputs += 1
        return self.buffer(type, (), position=self.num_inputs - 1, device="", is_by_value=True)

    def add(self, kind: type[_Node], **fields: Any) -> _Node:
        node = kind(origins=self.origins, serves=self.serves, **fields)
        self.nodes.append(node)
        self.producers |= dict.fromkeys(node.outputs, node)
        return node

    def _loop(
        self, kind: type[Loop], output: Buffer, space: Shape, body: Expr, **more: Any
    ) -> View:
        self.add(kind, output=output, space=space, body=body, place=output.place, **more)
        return output.view

    def map(
        self, shape: Sequence[int], body: Body, strides: Shape | None = None, **more: Any
    ) -> View:
        value = body(indices_of(shape))
        return self._loop(Map, self.buffer(value.type, shape, strides, **more), tuple(shape), value)

    def then(self, x: View, change: Callable[[Expr], Expr]) -> View:
        return self.map(x.shape, lambda i: change(x[i]))

    def shared(self, made: View) -> View:
        """The first of the loops that have come through here and compute the same."""
        node = self.producers[made.buffer]
        assert isinstance(node, Loop)
        key = type(node), node.body, node.op, node.space, node.axes, node.place, made.buffer.device
        return self.once(key, lambda: made)

    def once(self, key: object, make: Callable[[], View]) -> View:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def empty(self, shape: Shape, type: Type) -> View:
        return self.add(Empty, output=self.buffer(type, shape)).output.view

    def reduce(
        self,
        op: str,
        space: Sequence[int],
        axes: Collection[int],
        body: Body,
        unrolled: int = UNROLLED_TERMS,
        order: Sequence[int] | None = None,
    ) -> View:
        """The result keeps the axes, with size 1, and has the body's compute type.

        `order` lists its axes from the slowest in memory to the fastest.
        """
        value = body(indices_of(space))
        shape = [1 if axis in axes else size for axis, size in enumerate(space)]
        lengths = [space[axis] for axis in axes]
        if not all(lengths):
            return self.map(shape, lambda _: identity(op, value.type).widened)
        value, strides = value.widened, dense_strides(shape, order)
        if math.prod(lengths) > unrolled:
            output = self.buffer(value.type, shape, strides)
            return self._loop(Reduce, output, tuple(space), value, op=op, axes=(*sorted(axes),))
        reduced = [variables_of(space)[axis] for axis in axes]
        points = (delinearize(ZERO + n, lengths) for n in range(math.prod(lengths)))
        terms = [placed_at(value, reduced, point) for point in points]
        if op == "add" and value.type is F32 and math.prod(space) <= _TINY:
            terms = [term.to(F64) for term in terms]  # It costs nothing, and hides the order.
        return self.map(shape, lambda _: _in_pairs(op, terms).to(value.type), strides)

    def scan(self, op: str, space: Sequence[int], axis: int, body: Body) -> View:
        value = body(indices_of(space)).widened
        if not space or space[axis] <= 1:
            return self.map(space, lambda _: value)
        output = self.buffer(value.type, space)
        return self._loop(Scan, output, tuple(space), value, op=op, axes=(axis,))

    def _changed(self, base: Buffer) -> Buffer:
        return self.buffer(base.type, base.shape, base.strides, base=base, device=base.device)

    def scatter(self, op: str, start: View, space: Sequence[int], update: Update) -> View:
        """No `op` overwrites. `start` is a map of the caller's own, which nothing else may read."""
        if not all(space):
            return start.buffer.view
        target, body, guard = update(indices_of(space))
        place = linearize(target, start.strides or [1] * len(target))  # A scalar's is checked too.
        fields = {"space": tuple(space), "body": body, "place": place, "guard": guard}
        return self.add(Scatter, output=self._changed(start.buffer), op=op, **fields).output.view

    def write(self, target: View, source: View) -> None:
        """Changes an input, after all that reads it."""
        if not all(target.shape):
            return
        indices = indices_of(target.shape)
        strides = dense_strides(target.shape, target.order)
        value = self.map(target.shape, lambda i: source[i].to(target.type), strides)
        place = linearize(indices, target.strides, target.offset)
        output = self._changed(target.buffer)
        self.add(Write, output=output, space=target.shape, body=value[indices], place=place)

    def contraction(
        self,
        problem: Contraction,
        a: Body,
        b: Body,
        strides: Shape,
        unfolding: Contraction | None = None,
    ) -> View:
        """The result has the type of the sums."""
        left = a(tuple(variable.index for variable in (unfolding or problem).a_variables))
        right = b(tuple(variable.index for variable in problem.b_variables))
        output = self.buffer(PRECISIONS[problem.precision].compute_type, problem.shape, strides)
        operands = {"a": left, "b": right, "unfolding": unfolding}
        return self.add(Matmul, output=output, problem=problem, **operands).output.view


def _in_pairs(op: str, terms: list[Expr]) -> Expr:
    """A tree loses less to rounding than a chain does."""
    half = len(terms) // 2
    return apply(op, _in_pairs(op, terms[:half]), _in_pairs(op, terms[half:])) if half else terms[0]
