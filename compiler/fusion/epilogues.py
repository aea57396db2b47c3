"""Finds the nodes that can run on one block's part of a matmul, and rewrites them to do so.

Along each axis that the blocks cut, such a node may map the elements, or combine neighbours that
one block holds. If it reduces the whole axis, each block leaves a partial result, and the node
itself combines those later.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..graph.centred import KINDS
from ..graph.expressions import TRUE, Expr, below, fma, identity, masked, value_of, where, within
from ..graph.indices import (
    Gathered,
    Index,
    Indices,
    Variable,
    delinearize,
    dense_strides,
    linearize,
)
from ..graph.nodes import EXPORT, MAP, PART, REDUCE, Graph, Node, indices_of, variables_of
from ..graph.terms import rewriter, substitution, walk
from ..scheduling.tilings import Span
from .groups import MOST_ARRAYS, sources
from .work import instruction_count, loads

_MOST_INSTRUCTIONS, _MOST_MEMBERS = 600, 32


class _UnfitError(Exception):
    """The node needs elements that other blocks hold."""


class Axis(NamedTuple):
    """Variables of a node that count as one, the first of them slowest."""

    variables: tuple[Variable, ...]
    span: Span | None = None  # A block holds all of an axis that has none.
    is_reduced: bool = False

    @property
    def sizes(self) -> list[int]:
        return [x.size for x in self.variables]

    @property
    def size(self) -> int:
        return self.span.size if self.span else math.prod(self.sizes)

    @property
    def coordinate(self) -> Index:
        return linearize([x.index for x in self.variables], dense_strides(self.sizes))

    def whole(self, local: Index) -> Index:
        return self.span.origin + local * self.span.spacing if self.span else local

    def inside(self, local: Index) -> Expr:
        return below(self.whole(local), math.prod(self.sizes))

    def local(self, coordinate: Index) -> Index:
        if self.span is None or self.span.blocks == 1:
            return coordinate
        found, spacing = coordinate - self.span.origin, self.span.spacing
        leaves = found.low < 0 or found.high >= self.size * spacing or (found % spacing).high
        if leaves or found.variables & self.span.block.variables:
            raise _UnfitError
        return found // spacing

    @property
    def existing(self) -> Expr:
        """How many of the block's elements exist."""
        left = math.prod(self.sizes) - self.whole(Index((), 0))
        spacing = self.span.spacing if self.span else 1
        return value_of((left + spacing - 1) // spacing).max(0).min(self.size)


class _Member(NamedTuple):
    axes: list[Axis]
    value: Expr  # in the variables of the block's own space


def _all(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, TRUE)


def _whole_indices(axes: Sequence[Axis]) -> dict[Variable, Index]:
    own = zip(axes, indices_of([x.size for x in axes]), strict=True)
    found = (zip(x.variables, delinearize(x.whole(i), x.sizes), strict=True) for x, i in own)
    return {variable: index for pairs in found for variable, index in pairs}


@dataclass
class Epilogue:
    """`nodes` run in the block, on `tile`. `changes` say what becomes of the graph's own nodes."""

    graph: Graph
    product: Node
    tile: Node
    nodes: list[Node] = field(default_factory=list)
    members: dict[Node, _Member] = field(default_factory=dict)
    changes: dict[Node, dict[str, Any]] = field(default_factory=dict)
    origins: list[str] = field(default_factory=list)

    def _node(self, kind: str, like: Node, **fields: Any) -> Node:
        return self.graph.add(kind, like.type, **fields)

    def _coordinates(self, member: Node, offset: Index) -> Indices:
        own = zip(
            variables_of(member.space),
            delinearize(offset, member.shape, member.strides),
            strict=True,
        )
        change = substitution(dict(own))
        return tuple(change(x.coordinate) for x in self.members[member].axes)

    def _axes(self, node: Node, value: Expr) -> list[Axis]:
        """They follow those of the largest member that it reads."""
        variables = variables_of(node.space)
        reduced, axes = {variables[axis] for axis in node.axes}, list[Axis]()
        read = (x for x in loads(value) if x.node in self.members)
        member, offset = max(read, key=lambda x: math.prod(x.node.shape))
        own = zip(self.members[member].axes, self._coordinates(member, offset), strict=True)
        for axis, coordinate in own:
            taken = {x for other in axes for x in other.variables}
            if axis.span and (found := _followed(axis.span, coordinate, reduced, taken)):
                axes.append(found)
            elif axis.span and axis.span.blocks > 1:
                raise _UnfitError
        taken = {x for axis in axes for x in axis.variables}
        axes += [Axis((x,), None, x in reduced) for x in variables if x not in taken and x.size > 1]
        if math.prod(x.size for x in axes) > 4 * math.prod(self.tile.shape):
            raise _UnfitError
        return axes

    def _in_block(self, value: Expr, axes: list[Axis]) -> Expr:
        """Members come from the block's own arrays, and other loads keep within theirs."""
        own = list(zip(axes, variables_of([x.size for x in axes]), strict=True))

        def marked(term: Any) -> Any:
            if getattr(term, "op", "") == "load" and term.arguments[0] in self.members:
                node, offset = term.arguments
                return Expr("member", term.type, node, self._coordinates(node, offset))
            return term

        def resolved(term: Any) -> Any:
            if getattr(term, "op", "") == "member":
                their_axes, value = self.members[term.arguments[0]]
                local = list(map(Axis.local, their_axes, term.arguments[1]))
                variables = variables_of([x.size for x in their_axes])
                value = substitution(dict(zip(variables, local, strict=True)))(value)
                # Beyond the result's edge, an index may pass the end of what the block keeps.
                return masked(_all(map(within, local, (x.size for x in their_axes))), value)
            if getattr(term, "op", "") != "load":
                return term
            node, offset = term.arguments
            if offset.low >= 0 and offset.high < node.memory.storage_size:
                return term
            return masked(_all(x.inside(y.index) for x, y in own if _moves(offset, x, y)), term)

        return rewriter(resolved)(substitution(_whole_indices(axes))(rewriter(marked)(value)))

    def _kept(self, like: Node, axes: list[Axis], body: Expr, op: str = "") -> Expr:
        """Adds a node whose results stay in the block, and returns one of them."""
        space = tuple(x.size for x in axes)
        shape = tuple(1 if x.is_reduced else x.size for x in axes)
        own = list(zip(axes, indices_of(space), strict=True))
        if op:
            inside = _all(axis.inside(i) for axis, i in own if axis.is_reduced)
            body = where(inside, body, identity(op, body.type))
        steps = {x: -like.strides[int(x.name[1:])] for axis in axes for x in axis.variables}
        order = sorted(
            range(len(axes)),
            key=lambda n: max(map(steps.__getitem__, axes[n].variables), default=0),
        )
        strides, reduced = (
            dense_strides(shape, order),
            [n for n, x in enumerate(axes) if x.is_reduced],
        )
        place = linearize(indices_of(shape), strides)
        layout = {"space": space, "shape": shape, "strides": strides, "place": place}
        node = self._node(REDUCE if op else MAP, like, body=body, op=op, axes=(*reduced,), **layout)
        self.nodes.append(node)
        return Expr("load", node.type, node, place)

    def export(self, target: Node, axes: list[Axis], value: Expr, place: Index) -> None:
        axes = [Axis(()) if x.is_reduced else x for x in axes]
        space = tuple(x.size for x in axes)
        guard = _all(map(Axis.inside, axes, indices_of(space)))
        place = substitution(_whole_indices(axes))(place)
        fields = {"space": space, "body": value, "place": place, "guard": guard, "base": target}
        self.nodes.append(self._node(EXPORT, target, **fields))

    def _partial(self, node: Node, axes: list[Axis], value: Expr) -> Expr:
        """Stores the block's share, and returns one of the shares as the node will read them."""
        spans = [x.span for x in axes if x.is_reduced and x.span]
        counts = [x.blocks for x in spans]
        count, first = math.prod(counts), node.axes[0]
        shape = tuple(count if n == first else x for n, x in enumerate(node.shape))
        others = sorted(set(range(len(shape))) - {first}, key=lambda n: -node.strides[n])
        # A store to a part of a sector is slow, so neighbours should come from one block.
        is_last = count >= 32 and math.prod(x.size for x in axes if not x.is_reduced) < 8
        strides = dense_strides(shape, [*others, first] if is_last else [first, *others])
        shares = self._node(PART, node, shape=shape, strides=strides)
        number = linearize([x.block for x in spans], dense_strides(counts))
        self.export(
            shares,
            axes,
            value,
            linearize(indices_of(node.shape), strides) + number * strides[first],
        )
        self.changes[node] = {"space": shape, "axes": (first,)}
        return Expr("load", node.type, shares, linearize(indices_of(shape), strides))

    def _squares(self, node: Node, centre: Expr, x: Expr) -> None:
        """Each block sums about its own mean (Chan, Golub and LeVeque, 1979)."""
        axes = self._axes(node, x)
        if not _is_partial(axes):
            raise _UnfitError
        x, counts = self._in_block(x, axes), (y.existing.to(x.type) for y in axes if y.is_reduced)
        count = functools.reduce(Expr.__mul__, counts)
        mean = self._kept(node, axes, x, "add") / count.max(1)
        squares = self._kept(node, axes, KINDS["square"].term(mean, x), "add")
        mean, squares = (self._partial(node, axes, y) for y in (mean, squares))
        spans = [y.span for y in axes if y.is_reduced and y.span]
        share = indices_of(self.changes[node]["space"])[node.axes[0]]
        blocks = zip(spans, delinearize(share, [y.blocks for y in spans]), strict=True)
        change = {}
        for span, number in blocks:
            variables = [y for y, _ in span.block.terms]
            change |= zip(variables, delinearize(number, [y.size for y in variables]), strict=True)
        moved = KINDS["square"].term(centre, mean)
        self.changes[node]["body"] = fma(substitution(change)(count), moved, squares)

    def _absorb(self, node: Node, in_registers: bool, may_be_partial: bool) -> None:
        axes = self._axes(node, node.body)
        value, is_whole = (
            self._in_block(node.body, axes),
            _matches(axes, self.members[self.product].axes),
        )
        if in_registers and (node.axes or not is_whole or not self._reads_own(value, axes)):
            raise _UnfitError
        if node.axes and _is_partial(axes):
            if not may_be_partial or math.prod(x.size for x in axes if x.is_reduced) < 4:
                raise _UnfitError
            share = self._partial(node, axes, self._kept(node, axes, value, node.op))
            self.changes[node]["body"] = share
            return
        shrinks = 2 * math.prod(x.size for x in axes) <= math.prod(self.tile.shape)
        if node.axes or shrinks and not is_whole:
            value = self._kept(node, axes, value, node.op)
        self.members[node] = _Member([Axis(()) if x.is_reduced else x for x in axes], value)

    def _reads_own(self, value: Expr, axes: list[Axis]) -> bool:
        own = linearize(indices_of([x.size for x in axes]), self.tile.strides)
        return all(x.offset is own for x in loads(value) if x.node is self.tile)


def _moves(offset: Index, axis: Axis, local: Variable) -> bool:
    return not offset.variables.isdisjoint(axis.whole(local.index).variables)


def _matches(axes: list[Axis], others: list[Axis]) -> bool:
    return [x.span for x in axes] == [x.span for x in others]


def _is_partial(axes: list[Axis]) -> bool:
    return any(x.is_reduced and x.span and x.span.blocks > 1 for x in axes)


def _followed(span: Span, at: Index, reduced: set[Variable], taken: set[Variable]) -> Axis | None:
    """The leading variables of an index, if the rest of it never leaves a block."""
    chain: list[Any] = []
    step, rest = 1, at
    for atom, factor in at.terms:
        differs = chain and (
            (atom in reduced) != (chain[0] in reduced) or step != factor * atom.size
        )
        if not isinstance(atom, Variable) or atom in taken or factor < 0 or differs:
            break
        chain, step, rest = [*chain, atom], factor, rest - atom.index * factor
    fits = rest.low >= 0 and rest.high < step and not span.size % step
    if not fits or step > 1 and span.spacing > 1 or not chain and span.blocks > 1:
        return None
    if math.prod(x.size for x in chain) * step > span.blocks * span.size:
        return None  # It reaches past the last block, as a `cat` or a padding does.
    return Axis(
        (*chain,), span._replace(size=span.size // step), bool(chain) and chain[0] in reduced
    )


def _is_plain(node: Node) -> bool:
    """What lies beyond the result's edge must never serve as an index."""
    terms = walk(node.body)
    checks = any(isinstance(x, Gathered) or getattr(x, "op", "") == "checked" for x in terms)
    return node.kind in (MAP, REDUCE) and all(node.space) and not checks


def epilogue_of(
    graph: Graph,
    product: Node,
    tile: Node,
    spans: Sequence[Span],
    followers: Sequence[Node],
    in_registers: bool = False,
) -> Epilogue:
    """`followers` depend on the matmul, and are in order. Nothing is exported yet."""
    epilogue, after = Epilogue(graph, product, tile), set(followers)
    axes = [Axis((x,), y) for x, y in zip(variables_of(product.space), spans, strict=True)]
    own = linearize(indices_of([x.size for x in spans]), tile.strides)
    epilogue.members[product] = _Member(axes, Expr("load", tile.type, tile, own))
    centres = (x.body.arguments[:2] for x in followers if x.body.op == "centred")
    whole_rows = {y.node for kind, x in centres if kind != "square" for y in loads(x)}
    arrays: set[Node] = set()
    for node in followers:
        given, before = set(sources(node)), len(epilogue.nodes)
        late = given & after - epilogue.members.keys()
        is_light = (
            instruction_count(node.body, *(x.value for x in epilogue.members.values()))
            <= _MOST_INSTRUCTIONS
        )
        if given.isdisjoint(epilogue.members) or not is_light or not _is_plain(node):
            continue
        if len(arrays | given) > MOST_ARRAYS:
            continue
        try:
            if not late:
                epilogue._absorb(node, in_registers, node not in whole_rows)
            elif node.body.op == "centred" and node.body.arguments[0] == "square":
                _, centre, x = node.body.arguments
                read = {y.node for y in loads(x)}
                if (
                    in_registers
                    or read & late
                    or read.isdisjoint(epilogue.members)
                    or any(y.node in epilogue.members for y in loads(centre))
                ):
                    continue
                epilogue._squares(node, centre, x)
            else:
                continue
            epilogue.origins += node.origins
            arrays |= given
        except _UnfitError:
            del epilogue.nodes[before:]
        if len(epilogue.members) >= _MOST_MEMBERS:
            break
    return epilogue
