"""Finds the nodes that can run on a matmul's tile in shared memory, and rewrites them to do so.

Along each axis that the blocks cut, such a node may map the elements, or combine neighbours that
one block holds. If it reduces the whole axis, each block leaves a partial result, and the node
itself combines those later.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ...graph.buffers import Buffer, Shape, indices_of, placed_at, variables_of
from ...graph.builder import GraphBuilder
from ...graph.centred import KINDS
from ...graph.expressions import Expr, all_of, fma, identity, masked, where, within
from ...graph.indices import (
    Index,
    Indices,
    Variable,
    delinearize,
    dense_strides,
    linearize,
)
from ...graph.nodes import Loop, Map, Matmul, Node, Reduce
from ...graph.terms import rewriter, substitution
from ..regions import Export
from ..work import loads
from .common import Epilogue, Member, buffers_in
from .spans import Axis, Span, UnfitError, followed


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


class SharedEpilogue(Epilogue):
    """For the staged loop, whose tile lies in shared memory."""

    def __init__(
        self, builder: GraphBuilder, matmul: Matmul, tile: Buffer, spans: Sequence[Span]
    ) -> None:
        super().__init__(builder, matmul, tile)
        variables = variables_of(matmul.output.shape)
        axes = [Axis((variable,), span) for variable, span in zip(variables, spans, strict=True)]
        own = tile.load(linearize(indices_of(_space_of(axes)), tile.strides))
        self.members = {matmul.output: Member(matmul, axes, own)}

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
        return masked(all_of(map(within, local, _space_of(axes))), value)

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
            return masked(all_of(axis.inside(at) for axis, at in moving), term)

        return resolved(substitution(_whole_indices(axes))(marked(value)))

    def _kept(self, like: Loop, axes: list[Axis], body: Expr, op: str = "") -> Expr:
        """Adds a node whose results stay in the block, and returns one of them."""
        space = _space_of(axes)
        if op:
            own = zip(axes, indices_of(space), strict=True)
            inside = all_of(axis.inside(at) for axis, at in own if axis.is_reduced)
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

    def store(self, member: Member, target: Buffer, place: Index) -> None:
        self._export(target, member.axes, member.value, place)

    def _export(self, target: Buffer, axes: list[Axis], value: Expr, place: Index) -> None:
        axes = _without_reduced(axes)
        space = _space_of(axes)
        guard = all_of(map(Axis.inside, axes, indices_of(space)))
        place = substitution(_whole_indices(axes))(place)
        self.nodes.append(Export(output=target, space=space, body=value, place=place, guard=guard))

    def _partial(self, node: Loop, axes: list[Axis], value: Expr) -> Loop:
        """Stores the block's partial result, and returns the node that combines the blocks'."""
        spans = _reduced_spans(axes)
        counts = [span.blocks for span in spans]
        # A store to a part of a sector is slow, so neighbours should come from one block.
        is_last = math.prod(counts) >= 32 and math.prod(_space_of(_without_reduced(axes))) < 8
        partials, rest = self._partials(node, math.prod(counts), is_last, value)
        number = linearize([span.block for span in spans], dense_strides(counts))
        self._export(partials, axes, value, self._partial_place(node, partials, number))
        return rest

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
        if node.axes and _is_partial(axes):
            if not may_be_partial or math.prod(x.size for x in axes if x.is_reduced) < 4:
                raise UnfitError
            self.rests[node] = self._partial(node, axes, self._kept(node, axes, value, node.op))
            return
        shrinks = 2 * math.prod(_space_of(axes)) <= math.prod(self.tile.shape)
        if node.axes or shrinks and not is_whole:
            value = self._kept(node, axes, value, node.op)
        self.members[node.output] = Member(node, _without_reduced(axes), value)

    def _take(self, node: Loop, late: set[Buffer], may_be_partial: bool) -> None:
        if not late:
            self._absorb(node, may_be_partial)
            return
        values = self._centred_values(node, late)
        kind, centre, *_ = node.body.arguments
        if kind != "square":
            raise UnfitError
        self._squares(node, centre, *values)

    def _unsplittable(self, followers: Sequence[Node]) -> set[Buffer]:
        """These centres must share a kernel with their sums."""
        centres: set[Buffer] = set()
        for node in followers:
            if isinstance(node, Loop) and node.body.op == "centred":
                kind, centre, *_ = node.body.arguments
                if kind != "square":
                    centres |= buffers_in(centre)
        return centres
