"""What both kinds of matmul epilogue share: which followers to try, and their partial results."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...graph.buffers import Buffer, indices_of
from ...graph.builder import GraphBuilder
from ...graph.expressions import Expr
from ...graph.indices import Gathered, Index, dense_strides, linearize, with_index
from ...graph.nodes import Loop, Map, Matmul, Node, Reduce
from ..groups import MOST_ARRAYS
from ..work import instruction_count, loads
from .spans import UnfitError

_MOST_INSTRUCTIONS, _MOST_MEMBERS = 600, 32


class Member(NamedTuple):
    """A node whose results the block holds."""

    node: Node
    axes: Any  # They say which of its elements those are, in a way that suits the kind of epilogue.
    value: Expr


def buffers_in(value: Expr) -> set[Buffer]:
    return {access.buffer for access in loads(value)}


def _is_plain(node: Node) -> bool:
    """What lies beyond the result's edge must never serve as an index."""
    checks = any(isinstance(term, Gathered) or term.op == "checked" for term in node.terms)
    return isinstance(node, Map | Reduce) and all(node.space) and not checks


class Epilogue:
    """Builds the `nodes` that run in a block, on its `tile`.

    It computes the `members` whole. `rests` take the place of the nodes that it does a part of.
    """

    def __init__(self, builder: GraphBuilder, matmul: Matmul, tile: Buffer) -> None:
        self._builder, self.matmul, self.tile = builder, matmul, tile
        self.members: dict[Buffer, Member] = {}
        self.rests: dict[Node, Loop] = {}
        self.nodes: list[Loop] = []

    @property
    def absorbed(self) -> list[Node]:
        return [*(member.node for member in self.members.values()), *self.rests]

    def store(self, member: Member, target: Buffer, place: Index) -> None:
        """`place` is in the member's own indices, and in the block's."""
        raise NotImplementedError

    def _unsplittable(self, followers: Sequence[Node]) -> set[Buffer]:
        """The reductions of which no block should do a mere part."""
        raise NotImplementedError

    def _take(self, node: Loop, late: set[Buffer], may_be_partial: bool) -> None:
        """`late` are its inputs that exist only after this kernel. It may raise `UnfitError`."""
        raise NotImplementedError

    def _centred_values(self, node: Loop, late: set[Buffer]) -> tuple[Expr, ...]:
        """Of a reduction whose centre alone comes late, as a variance's mean may."""
        if node.body.op != "centred":
            raise UnfitError
        _, centre, *values = node.body.arguments
        read = set[Buffer]().union(*map(buffers_in, values))
        if read & late or read.isdisjoint(self.members) or buffers_in(centre) & {*self.members}:
            raise UnfitError
        return tuple(values)

    def _partials(self, node: Loop, count: int, is_last: bool, like: Expr) -> tuple[Buffer, Loop]:
        """An array for so many partial results of each element, and a node that combines them."""
        first = node.axes[0]
        shape = with_index(node.kept_shape, first, count)
        others = [axis for axis in node.output.view.order if axis != first]
        strides = dense_strides(shape, [*others, first] if is_last else [first, *others])
        partials = self._builder.buffer(like.type, shape, strides)
        body = partials.load(partials.place)
        return partials, dataclasses.replace(node, space=shape, axes=(first,), body=body)

    @staticmethod
    def _partial_place(node: Loop, partials: Buffer, number: Index) -> Index:
        indices = with_index(indices_of(node.kept_shape), node.axes[0], number)
        return linearize(indices, partials.strides)

    def take(self, followers: Sequence[Node]) -> None:
        """As many as fit. They depend on the matmul, and are in order."""
        after = {buffer for node in followers for buffer in node.outputs}
        whole = self._unsplittable(followers)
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
                self._take(node, (given & after) - self.members.keys(), node.output not in whole)
                arrays |= given
            except UnfitError:
                del self.nodes[before:]
            if len(self.members) >= _MOST_MEMBERS:
                break

    def in_partial_sums(self, parts: int, part: Index) -> None:
        """For split-K: each block stores its sums, and a reduction takes the matmul's place."""
        output = self.matmul.output
        partials = self._builder.buffer(output.type, (parts * output.storage_size,))
        self.store(self.members.pop(output), partials, output.place + part * output.storage_size)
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
