"""Float programs as graphs whose constants are numbers to fit."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...envs.elementwise.scorer import Scorer
from ...envs.speed.costs import CostModel
from ...envs.tasks.types import FloatType
from ...grammar.code import FLAGS, NEGATED, OPCODE, SOURCES
from ..common.drafts import AUTHOR, Author, Constant, Draft


class Node:
    """An instruction, or with a negative opcode the input `~opcode`.

    An operand is a node, a float to fit, or a `Constant` whose bits stay as they are.
    """

    __slots__ = ("author", "opcode", "operands")

    def __init__(
        self, opcode: int, operands: "Sequence[Operand]" = (), author: int = Author.FITTER
    ) -> None:
        self.opcode, self.operands, self.author = opcode, tuple(operands), author

    def reading(self, operands: "Sequence[Operand]") -> "Node":
        return Node(self.opcode, operands, self.author)


Operand = Node | float | Constant


class Formula(NamedTuple):
    """A graph laid flat. Its last line is the result."""

    lines: list[list[int]]
    places: list[tuple[int, int]]  # the line and the word of each constant to fit
    constants: list[float]
    cost: float  # the sum of its instructions' costs, which measures its complexity
    cycles: float

    @property
    def shape(self) -> tuple[int, ...]:
        """The same for formulas that differ only in fitted constants and authors."""
        return tuple(x for words in self.lines for x in (words[OPCODE], *words[FLAGS:]))


def walk(root: Node) -> list[Node]:
    """Every node, each after its operands."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for operand in node.operands:
            if type(operand) is Node and operand not in seen:
                visit(operand)
        seen[node] = None

    visit(root)
    return list(seen)


def replaced(nodes: list[Node], old: Node, new: Node) -> Node:
    """The root of `walk`'s nodes, with `new` wherever `old` was read."""
    changed: dict[Operand, Node] = {old: new}
    for node in nodes[nodes.index(old) + 1 :]:
        if any(x in changed for x in node.operands):
            changed[node] = node.reading([changed.get(x, x) for x in node.operands])
    return changed.get(nodes[-1], nodes[-1])


def flatten(root: Node, inputs: int, model: CostModel) -> Formula:
    rows: dict[Node, int] = {}
    known: dict[tuple[int, ...], int] = {}
    lines, places, constants, cost = [], [], [], 0.0
    for node in walk(root):
        if node.opcode < 0:
            rows[node] = ~node.opcode
            continue
        words, fixed = [node.opcode, node.author, inputs + len(lines), 0b1111, 0, 0, 0, 0], True
        for place, operand in enumerate(node.operands):
            if isinstance(operand, Node):
                words[FLAGS] ^= 1 << place
                words[SOURCES + place] = rows[operand]
            elif isinstance(operand, Constant):
                words[SOURCES + place] = operand
            else:
                places.append((len(lines), SOURCES + place))
                constants.append(operand)
                fixed = False
        rows[node] = inputs + len(lines)
        if fixed:
            rows[node] = known.setdefault((node.opcode, *words[FLAGS:]), rows[node])
        if rows[node] == inputs + len(lines):
            lines.append(words)
            cost += model.costs[node.opcode]
    return Formula(lines, places, constants, cost, model.cycles(x[OPCODE] for x in lines))


def graph(
    lines: Sequence[Sequence[int]],
    inputs: Sequence[Node],
    constant: Callable[[int, int], Operand],
    arities: Sequence[int],
) -> list[Node]:
    """A node for each row. `constant` gives the immediate at a line and a word."""
    nodes = list(inputs)
    for index, words in enumerate(lines):
        operands = [
            constant(index, at) if words[FLAGS] >> at - SOURCES & 1 else nodes[words[at]]
            for at in range(SOURCES, SOURCES + arities[words[OPCODE]])
        ]
        if words[FLAGS] & NEGATED:
            operands[:2] = operands[1::-1]
        nodes.append(Node(words[OPCODE], operands, words[AUTHOR]))
    return nodes


def bits_of(type_: FloatType, values: np.ndarray) -> np.ndarray:
    """One of 16 bits is in both halves."""
    return type_.encode(values).astype(np.uint32) * np.uint32(0x10001 if type_.bits == 16 else 1)


def as_draft(scorer: Scorer, formula: Formula, output: int, type_: FloatType) -> Draft:
    lines = [list(words) for words in formula.lines]
    bits = bits_of(type_, np.array(formula.constants)).tolist()
    for (index, at), word in zip(formula.places, bits, strict=True):
        lines[index][at] = word
    empty = Draft.empty(scorer)
    return Draft.of(empty.inputs, lines, empty.results).giving(
        output, empty.inputs + len(lines) - 1
    )
