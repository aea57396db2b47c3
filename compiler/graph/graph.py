"""A graph, and what makes one valid. Later stages keep its outputs, and have other steps."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from .buffers import Buffer, View, variables_of
from .expressions import Expr
from .indices import Quotient, Remainder
from .nodes import Attention, Call, Loop, Matmul, Node, Write, views_in, with_views
from .padding import Extents
from .terms import rewriter

Step = TypeVar("Step")


class InvalidPlanError(AssertionError):
    """A stage's result breaks its rules. That is a fault of the compiler's, or of an agent's."""


def require(holds: object, subject: object, fault: str) -> None:
    if not holds:
        raise InvalidPlanError(f"{subject} {fault}")


@dataclass(frozen=True)
class Stage(Generic[Step]):
    """Its steps are in an order in which they can run."""

    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]  # views, numbers and symbols
    num_inputs: int

    @functools.cached_property
    def results(self) -> frozenset[Buffer]:
        return frozenset(view.buffer for view in views_in(self.outputs))

    @functools.cached_property
    def producers(self: "Stage[Node]") -> dict[Buffer, Node]:
        return {buffer: node for node in self.steps for buffer in node.outputs}

    def with_steps(self, steps: Iterable[Step]) -> Self:
        return dataclasses.replace(self, steps=tuple(steps))

    def __str__(self) -> str:
        return "\n".join([*map(str, self.steps), f"return {', '.join(map(str, self.outputs))}"])


@dataclass(frozen=True)
class Graph(Stage[Node]):
    formulas: tuple[Any, ...] = ()  # that give its last inputs from the call's sizes
    extents: Extents = dataclasses.field(default_factory=dict)  # Nobody needs what lies beyond.
    repeats: bool = False  # whether each run must give the same bits

    @property
    def buffers(self) -> frozenset[Buffer]:
        return self.results.union(*(node.inputs + node.outputs for node in self.steps))

    @property
    def next_id(self) -> int:
        return 1 + max((buffer.id for buffer in self.buffers), default=-1)

    @property
    def devices(self) -> set[str]:
        return {buffer.device for buffer in self.buffers}

    @functools.cached_property
    def readers(self) -> defaultdict[Buffer, list[Node]]:
        readers = defaultdict[Buffer, list[Node]](list)
        for node in self.steps:
            for buffer in node.inputs:
                readers[buffer].append(node)
        return readers

    def pruned(self) -> Self:
        """Without the nodes that change nothing that the caller can see."""
        live, kept = set(self.results), []
        for node in reversed(self.steps):
            is_seen = any(buffer in live or buffer.is_in_an_input for buffer in node.outputs)
            if is_seen or isinstance(node, Call):
                live.update(node.inputs)
                kept.append(node)
        return self.with_steps(reversed(kept))

    def in_order(self) -> Self:
        """Each node stays where it is, unless an earlier one needs it."""
        done: dict[Node, None] = {}
        stack = [(node, False) for node in reversed(self.steps)]
        while stack:
            node, is_open = stack.pop()
            if is_open:
                done[node] = None
            elif node not in done:
                sources = filter(None, map(self.producers.get, reversed(node.inputs)))
                stack += [(node, True), *((source, False) for source in sources)]
        return self.with_steps(done)

    def with_buffers(self, replacements: Mapping[Buffer, Buffer]) -> Self:
        """Its nodes read other buffers, of the same layouts."""

        def view(old: View) -> View:
            return dataclasses.replace(old, buffer=replacements[old.buffer])

        return self.with_views_of(replacements.keys(), view)

    def with_views_of(self, buffers: Set[Buffer], replacement: Callable[[View], View]) -> Self:
        """Wherever it reads or returns a view of one of the buffers, it has another."""

        def view(old: View) -> View:
            return replacement(old) if old.buffer in buffers else old

        @rewriter
        def change(term: Any) -> Any:
            if term.op != "read":
                return term
            return Expr("read", term.type, view(term.arguments[0]), term.arguments[1])

        def reading(node: Node) -> Node:
            if buffers.isdisjoint(node.inputs):
                return node
            if isinstance(node, Call):
                arguments, keywords = with_views((node.arguments, node.keywords), view)
                return dataclasses.replace(node, arguments=arguments, keywords=keywords)
            return node.rewritten(change)

        steps = tuple(map(reading, self.steps))
        return dataclasses.replace(self, steps=steps, outputs=with_views(self.outputs, view))


def validate_order(stage: Stage[Node]) -> None:
    """Each array has one owner, which comes before its readers. So there is no cycle."""
    written: set[Buffer] = set()

    def is_ready(buffer: Buffer) -> bool:
        return buffer in written or buffer.position is not None or not buffer.storage_size

    for node in stage.steps:
        for buffer in node.inputs:
            require(is_ready(buffer), node, f"reads {buffer} before it is written")
        require(written.isdisjoint(node.outputs), node, "writes what another has written")
        written.update(node.outputs)
    for buffer in stage.results:
        require(is_ready(buffer), buffer, "is returned, and never written")


def _validate_node(node: Node) -> None:
    known: Iterable[Any] = ()
    if isinstance(node, Loop):
        known = variables_of(node.space)
        require(node.body.type is node.output.type, node, "has a body of another type")
        if not node.output.base:
            is_dense = node.place is node.output.place
            require(is_dense and node.output.shape in (node.space, node.kept_shape), node, _MISFIT)
        elif isinstance(node, Write):
            require(node.place.high < node.output.storage_size, node, _MISFIT)
    elif isinstance(node, Matmul):
        known = *node.a_variables, *node.problem.b_variables
        require(node.output.shape == node.problem.shape, node, _MISFIT)
    used = frozenset().union(*[read.variables for read in node.reads])
    require(isinstance(node, Attention) or used.issubset(known), node, "has a stray index")
    for term in node.terms:
        if isinstance(term, Quotient | Remainder):
            require(not term.of.high >> 63, node, "has an index of more than 64 bits")
        elif term.op == "read":
            view = term.arguments[0]
            require(view.end <= view.buffer.storage_size, node, f"reads past the end of {view}")


_MISFIT = "does not fit its output"


def validate(graph: Graph) -> None:
    validate_order(graph)
    for node in graph.steps:
        _validate_node(node)
