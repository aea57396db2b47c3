"""Finds the nodes that can run on one block's part of a matmul, and rewrites them to do so.

Along each axis that the blocks cut, such a node may map the elements, or combine neighbours that
one block holds. If it reduces the whole axis, each block leaves a partial result, and the node
itself combines those later.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..graph.buffers import Buffer, Shape, indices_of, placed_at, variables_of
from ..graph.builder import GraphBuilder
from ..graph.centred import KINDS
from ..graph.expressions import TRUE, Expr, fma, identity, masked, where, within
from ..graph.indices import (
    Gathered,
    Index,
    Indices,
    Variable,
    delinearize,
    dense_strides,
    linearize,
    with_index,
)
from ..graph.nodes import Loop, Map, Matmul, Node, Reduce
from ..graph.terms import rewriter, substitution
from .groups import MOST_ARRAYS
from .regions import Export
from .spans import Axis, Span, UnfitError, followed
from .work import instruction_count, loads

_MOST_INSTRUCTIONS, _MOST_MEMBERS = 600, 32


class _Member(NamedTuple):
    node: Node
    axes: list[Axis]
    value: Expr  # in the variables of the block's own space


def _all(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, TRUE)


def _space_of(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.size for axis in axes)


def _without_reduced(axes: Iterable[Axis]) -> list[Axis]:
    return [Axis(()) if axis.is_reduced else axis for axis in axes]


def _whole_indices(axes: Sequence[Axis]) -> dict[Variable, Index]:
    indices = {}
    for axis, local in zip(axes, indices_of(_space_of(axes)), strict=True):
        indices |= zip(axis.variables, delinearize(axis.whole(local), axis.sizes), strict=True)
    return indices


def _reduced_spans(axes: Iterable[Axis]) -> list[Span]:
    return [axis.span for axis in axes if axis.is_reduced and axis.span]


def _is_partial(axes: Iterable[Axis]) -> bool:
    return any(span.blocks > 1 for span in _reduced_spans(axes))


def _buffers_in(value: Expr) -> set[Buffer]:
    return {access.buffer for access in loads(value)}


def _is_plain(node: Node) -> bool:
    """What lies beyond the result's edge must never serve as an index."""
    checks = any(isinstance(term, Gathered) or term.op == "checked" for term in node.terms)
    return isinstance(node, Map | Reduce) and all(node.space) and not checks


class Epilogue:
    """Builds the `nodes` that run in a block, on its `tile`. Unless `in_registers`, it may reduce.

    It computes the `members` whole. `rests` take the place of the nodes that it does a part of.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        matmul: Matmul,
        tile: Buffer,
        spans: Sequence[Span],
        in_registers: bool,
    ) -> None:
        self._builder, self._in_registers = builder, in_registers
        self.matmul, self.tile = matmul, tile
        variables = variables_of(matmul.output.shape)
        axes = [Axis((variable,), span) for variable, span in zip(variables, spans, strict=True)]
        own = tile.load(linearize(indices_of(_space_of(axes)), tile.strides))
        self.members = {matmul.output: _Member(matmul, axes, own)}
        self.rests: dict[Node, Loop] = {}
        self.nodes: list[Loop] = []

    @property
    def absorbed(self) -> list[Node]:
        return [*(member.node for member in self.members.values()), *self.rests]

    def _coordinates(self, member: Buffer, offset: Index) -> Indices:
        indices = delinearize(offset, member.shape, member.strides)
        placed = substitution(dict(zip(variables_of(member.shape), indices, strict=True)))
        return tuple(placed(axis.coordinate) for axis in self.members[member].axes)

    def _axes(self, node: Loop, value: Expr) -> list[Axis]:
        """They follow those of the largest member that it reads."""
        variables = variables_of(node.space)
        reduced = {variables[axis] for axis in node.axes}
        read = (access for access in loads(value) if access.buffer in self.members)
        member, offset = max(read, key=lambda access: math.prod(access.buffer.shape))
        axes: list[Axis] = []
        taken: set[Variable] = set()
        for theirs, at in zip(
            self.members[member].axes, self._coordinates(member, offset), strict=True
        ):
            if theirs.span and (axis := followed(theirs.span, at, reduced, taken)):
                axes.append(axis)
                taken.update(axis.variables)
            elif theirs.span and theirs.span.blocks > 1:
                raise UnfitError
        others = (variable for variable in variables if variable not in taken and variable.size > 1)
        axes += [Axis((variable,), None, variable in reduced) for variable in others]
        if math.prod(_space_of(axes)) > 4 * math.prod(self.tile.shape):
            raise UnfitError
        return axes

    def _member_at(self, member: Buffer, coordinates: Indices) -> Expr:
        _, axes, value = self.members[member]
        local = list(map(Axis.local, axes, coordinates))
        value = placed_at(value, variables_of(_space_of(axes)), local)
        # Beyond the result's edge, an index may pass the end of what the block keeps.
        return masked(_all(map(within, local, _space_of(axes))), value)

    def _in_block(self, value: Expr, axes: list[Axis]) -> Expr:
        """Members come from the block's own arrays, and other loads keep within theirs."""
        own = list(zip(axes, indices_of(_space_of(axes)), strict=True))

        @rewriter
        def marked(term: Any) -> Any:
            if term.op != "load" or term.arguments[0] not in self.members:
                return term
            return Expr("member", term.type, term.arguments[0], self._coordinates(*term.arguments))

        @rewriter
        def resolved(term: Any) -> Any:
            if term.op == "member":
                return self._member_at(*term.arguments)
            if term.op != "load":
                return term
            buffer, offset = term.arguments
            if offset.low >= 0 and offset.high < buffer.memory.storage_size:
                return term
            moving = ((axis, at) for axis, at in own if offset.variables & axis.whole(at).variables)
            return masked(_all(axis.inside(at) for axis, at in moving), term)

        return resolved(substitution(_whole_indices(axes))(marked(value)))

    def _kept(self, like: Loop, axes: list[Axis], body: Expr, op: str = "") -> Expr:
        """Adds a node whose results stay in the block, and returns one of them."""
        space = _space_of(axes)
        if op:
            own = zip(axes, indices_of(space), strict=True)
            inside = _all(axis.inside(at) for axis, at in own if axis.is_reduced)
            body = where(inside, body, identity(op, body.type))
        steps = dict(zip(variables_of(like.space), like.output.strides, strict=True))

        def least_step(number: int) -> int:
            return min((steps[variable] for variable in axes[number].variables), default=0)

        shape = _space_of(_without_reduced(axes))
        strides = dense_strides(shape, sorted(range(len(axes)), key=lambda n: -least_step(n)))
        output = self._builder.buffer(like.output.type, shape, strides, is_on_chip=True)
        reduced = tuple(number for number, axis in enumerate(axes) if axis.is_reduced)
        kind = Reduce if op else Map
        self.nodes.append(
            kind(output=output, space=space, body=body, place=output.place, op=op, axes=reduced)
        )
        return output.load(output.place)

    def export(self, target: Buffer, axes: list[Axis], value: Expr, place: Index) -> None:
        axes = _without_reduced(axes)
        space = _space_of(axes)
        guard = _all(map(Axis.inside, axes, indices_of(space)))
        place = substitution(_whole_indices(axes))(place)
        self.nodes.append(Export(output=target, space=space, body=value, place=place, guard=guard))

    def _partial(self, node: Loop, axes: list[Axis], value: Expr) -> Loop:
        """Stores the block's partial result, and returns the node that combines the blocks'."""
        spans = _reduced_spans(axes)
        counts = [span.blocks for span in spans]
        first = node.axes[0]
        shape = with_index(node.kept_shape, first, math.prod(counts))
        others = [axis for axis in node.output.view.order if axis != first]
        # A store to a part of a sector is slow, so neighbours should come from one block.
        is_last = shape[first] >= 32 and math.prod(_space_of(_without_reduced(axes))) < 8
        strides = dense_strides(shape, [*others, first] if is_last else [first, *others])
        partials = self._builder.buffer(node.output.type, shape, strides)
        number = linearize([span.block for span in spans], dense_strides(counts))
        place = linearize(with_index(indices_of(node.kept_shape), first, number), strides)
        self.export(partials, axes, value, place)
        body = partials.load(partials.place)
        return dataclasses.replace(node, space=shape, axes=(first,), body=body)

    def _squares(self, node: Loop, centre: Expr, value: Expr) -> None:
        """Each block sums about its own mean (Chan, Golub and LeVeque, 1979)."""
        axes = self._axes(node, value)
        if not _is_partial(axes):
            raise UnfitError
        value = self._in_block(value, axes)
        counts = (axis.existing.to(value.type) for axis in axes if axis.is_reduced)
        count = functools.reduce(Expr.__mul__, counts)
        own_mean = self._kept(node, axes, value, "add") / count.max(1)
        own_squares = self._kept(node, axes, KINDS["square"].term(own_mean, value), "add")
        mean = self._partial(node, axes, own_mean).body
        rest = self._partial(node, axes, own_squares)
        spans = _reduced_spans(axes)
        numbers = delinearize(indices_of(rest.space)[node.axes[0]], [x.blocks for x in spans])
        for_block = {}
        for span, number in zip(spans, numbers, strict=True):
            variables = [variable for variable, _ in span.block.terms]
            digits = delinearize(number, [variable.size for variable in variables])
            for_block |= zip(variables, digits, strict=True)
        body = fma(substitution(for_block)(count), KINDS["square"].term(centre, mean), rest.body)
        self.rests[node] = dataclasses.replace(rest, body=body)

    def _absorb(self, node: Loop, may_be_partial: bool) -> None:
        axes = self._axes(node, node.body)
        value = self._in_block(node.body, axes)
        spans = [axis.span for axis in self.members[self.matmul.output].axes]
        is_whole = [axis.span for axis in axes] == spans
        if self._in_registers and (node.axes or not is_whole or not self._reads_own(value, axes)):
            raise UnfitError
        if node.axes and _is_partial(axes):
            if not may_be_partial or math.prod(x.size for x in axes if x.is_reduced) < 4:
                raise UnfitError
            self.rests[node] = self._partial(node, axes, self._kept(node, axes, value, node.op))
            return
        shrinks = 2 * math.prod(_space_of(axes)) <= math.prod(self.tile.shape)
        if node.axes or shrinks and not is_whole:
            value = self._kept(node, axes, value, node.op)
        self.members[node.output] = _Member(node, _without_reduced(axes), value)

    def _reads_own(self, value: Expr, axes: list[Axis]) -> bool:
        own = linearize(indices_of(_space_of(axes)), self.tile.strides)
        return all(offset is own for buffer, offset in loads(value) if buffer is self.tile)

    def _take(self, node: Loop, late: set[Buffer], may_be_partial: bool) -> None:
        """`late` are its inputs that exist only after this kernel. A variance's mean may be one."""
        if not late:
            self._absorb(node, may_be_partial)
            return
        if self._in_registers or node.body.op != "centred" or node.body.arguments[0] != "square":
            raise UnfitError
        _, centre, value = node.body.arguments
        read = _buffers_in(value)
        if (
            read & late
            or read.isdisjoint(self.members)
            or self.members.keys() & _buffers_in(centre)
        ):
            raise UnfitError
        self._squares(node, centre, value)

    def take(self, followers: Sequence[Node]) -> None:
        """As many as fit. They depend on the matmul, and are in order."""
        after = {buffer for node in followers for buffer in node.outputs}
        whole_rows: set[Buffer] = set()  # the centres that must share a kernel with their sums
        for node in followers:
            if isinstance(node, Loop) and node.body.op == "centred":
                kind, centre, *_ = node.body.arguments
                if kind != "square":
                    whole_rows |= _buffers_in(centre)
        arrays: set[Buffer] = set()
        for node in followers:
            given = set(node.inputs)
            if given.isdisjoint(self.members) or len(arrays | given) > MOST_ARRAYS:
                continue
            if not isinstance(node, Loop) or not _is_plain(node):
                continue
            values = (member.value for member in self.members.values())
            if instruction_count(node.body, *values) > _MOST_INSTRUCTIONS:
                continue
            before = len(self.nodes)
            try:
                self._take(
                    node, (given & after) - self.members.keys(), node.output not in whole_rows
                )
                arrays |= given
            except UnfitError:
                del self.nodes[before:]
            if len(self.members) >= _MOST_MEMBERS:
                break

    def in_partial_sums(self, parts: int, part: Index) -> None:
        """For split-K: each block stores its sums, and a reduction takes the matmul's place."""
        output = self.matmul.output
        _, axes, value = self.members.pop(output)
        partials = self._builder.buffer(output.type, (parts * output.storage_size,))
        self.export(partials, axes, value, output.place + part * output.storage_size)
        space = *output.shape, parts
        body = partials.load(linearize(indices_of(space), (*output.strides, output.storage_size)))
        self.rests[self.matmul] = Reduce(
            origins=self.matmul.origins,
            output=output,
            space=space,
            body=body,
            place=output.place,
            op="add",
            axes=(len(output.shape),),
        )
