"""The arrays and registers that all parts of one kernel share."""

import itertools
from collections.abc import Iterable, Sequence

from ...grammar.kernels import Affine, Kernel, Loop
from ...grammar.kernels.program import GLOBAL, THREAD, Array, Body
from ..graph.indices import Variable
from ..graph.nodes import PART, Node
from ..graph.types import Type


class Frame:
    """Names go by position, so that equal kernels have one text."""

    def __init__(self) -> None:
        self.numbers = itertools.count(1)  # for registers
        self._inputs: dict[Node, str] = {}
        self._outputs: dict[Node, str] = {}
        self._own: dict[Node, Array] = {}

    def write_to(self, nodes: Iterable[Node]) -> None:
        self._outputs |= {x.memory: f"y{n}" for n, x in enumerate(nodes)}

    def place(self, node: Node, name: str, space: str, start: int = 0) -> Node:
        """In shared memory, or in registers."""
        self._own[node] = Array(name, node.type.name, node.storage_size, True, True, space, start)
        return node

    def declare(self, name: str, type: Type, size: int, space: str, start: int = 0) -> Node:
        node = Node(-1 - len(self._own), PART, type, "", (), (size,), (1,))
        return self.place(node, name, space, start)

    def space_of(self, node: Node) -> str:
        return self._own[node].space if node in self._own else GLOBAL

    def name_of(self, node: Node) -> str:
        if node in self._own:
            return self._own[node].name
        name = self._outputs.get(node.memory)
        return name or self._inputs.setdefault(node.memory, f"x{len(self._inputs)}")

    def kernel(self, body: Body) -> tuple[Kernel, list[Node]]:
        """Also returns the nodes whose arrays are its arguments."""
        names = self._inputs | self._outputs
        given = (
            Array(names[x], x.type.name, x.storage_size, x in self._outputs, x.aligned)
            for x in names
        )
        return Kernel(body, arrays=(*given, *self._own.values())), list(names)


def enclosed(loops: Sequence[tuple[str, Variable]], body: Body) -> Body:
    for kind, variable in reversed(loops):
        if variable.size > 1 or kind == THREAD:
            body = (Loop(kind, variable.name, Affine((), variable.size), body),)
    return body
