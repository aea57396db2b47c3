"""Random changes to a formula. Most growth leaves its values as they were, for the fit to move."""

import random
from collections.abc import Callable

from ...envs.elementwise.scorer import Scorer
from ...grammar import Kind
from ..common.drafts import Constant
from .formulas import Node, Operand, replaced, walk

_NAMES = {
    Kind.F32: ("FFMA", "FMUL", "FADD"),
    Kind.F16X2: ("HFMA2", "HMUL2", "HADD2"),
    Kind.BF16X2: ("HFMA2.BF16", "HMUL2.BF16", "HADD2.BF16"),
}
_SMALL = 1e-3


def multiply_add(scorer: Scorer, kind: Kind) -> int:
    return scorer.opcode(_NAMES[kind][0])


class Moves:
    def __init__(
        self, scorer: Scorer, kind: Kind, leaves: list[Node], reach: float, rng: random.Random
    ) -> None:
        """`leaves` are the inputs as floats of this kind, and `reach` is their typical size."""
        self._leaves, self._reach, self._rng = leaves, reach, rng
        self._mad, self._mul, self._add = map(scorer.opcode, _NAMES[kind])
        self._by_arity: dict[int, list[int]] = {1: [], 2: [], 3: []}
        for opcode, row in enumerate(scorer.language.instructions):
            if scorer.rules.enabled[opcode] and {row.result, *row.sources} == {kind}:
                self._by_arity[len(row.sources)].append(opcode)
        self._own = {opcode for group in self._by_arity.values() for opcode in group}
        self._select, self._above = scorer.opcode("SEL"), scorer.opcode("FSETP.GT")
        self._tests = set(scorer.is_test.nonzero()[0].tolist())
        self._abs = scorer.opcode("FABS") if kind == Kind.F32 else -1
        self._can_select = kind == Kind.F32 and min(self._select, self._above) >= 0
        self._moves: list[Callable[[Node, list[Node]], Node]] = [
            *[self._scale, self._raise_degree, self._raise_degree, self._wrap, self._wrap],
            *[self._rewire, self._rewire, self._retype, self._retype, self._skip, self._skip],
            *[self._add_term, self._shake, self._branch],
        ]

    def _number(self) -> float:
        rng = self._rng
        return rng.choice((1.0, 1.0, -1.0, 0.5, 0.0)) if rng.random() < 0.5 else rng.gauss(0, 1)

    def _affine(self, node: Node, scale: float | None = None) -> Node:
        rng = self._rng
        if scale is None:
            scale = (self._number() or 1.0) / (self._reach if node in self._leaves else 1)
            scale *= rng.choice((0.1, 1, 1, 3))
        if self._mul >= 0 and rng.random() < 0.3:
            return Node(self._mul, (node, scale))
        return Node(self._mad, (node, scale, self._number()))

    def _unit(self, node: Node, others: list[Node]) -> Node:
        """Something that is not linear in the node."""
        rng, draw = self._rng, self._rng.random()
        inner = self._affine(node) if rng.random() < 0.6 else node
        if draw < 0.6 and self._by_arity[1]:
            return Node(rng.choice(self._by_arity[1]), (inner,))
        other = rng.choice([*others, *self._leaves, inner, inner])
        if draw < 0.75 and self._by_arity[2]:
            return Node(rng.choice(self._by_arity[2]), (inner, rng.choice((other, self._number()))))
        if draw < 0.88 or self._mul < 0:
            return Node(rng.choice(self._by_arity[3]), (inner, other, self._number()))
        return Node(self._mul, (inner, other))

    def fresh(self) -> Node:
        rng, nodes = self._rng, [self._rng.choice(self._leaves)]
        for _ in range(rng.choice((0, 0, 1, len(self._leaves)))):  # a sum of products
            if rng.random() < 0.6:
                factors = [rng.choice(self._leaves)] * 2
            else:
                factors = rng.choices(self._leaves, k=2)
            nodes.append(Node(self._mad, (*factors, nodes[-1] if nodes[1:] else 1.0)))
        for _ in range(rng.choice((1, 1, 2, 2, 2, 3))):
            nodes.append(self._unit(nodes[-1] if rng.random() < 0.9 else rng.choice(nodes), nodes))
        if rng.random() < 0.35:  # a gate
            gate = self._affine(nodes[-1]) if rng.random() < 0.5 else nodes[-1]
            return Node(self._mad, (gate, rng.choice(self._leaves), 0.0))
        return self._affine(nodes[-1]) if rng.random() < 0.6 else nodes[-1]

    def changed(self, root: Node) -> Node:
        rng = self._rng
        for _ in range(rng.choice((1, 1, 1, 2, 2, 3))):
            nodes = walk(root)
            values = [x for x in nodes if x.opcode not in self._tests]
            at = rng.randrange(len(values)) if rng.random() < 0.85 else len(values) - 1
            new = rng.choice(self._moves)(values[at], values[:at] + self._leaves)
            root = replaced(nodes, values[at], new)
        return root

    def grown(self, root: Node) -> list[Node]:
        """Every way to make one constant a line in an input, its square or an earlier value."""
        nodes, roots = walk(root), []
        squares = [Node(self._mul, (x, x)) for x in self._leaves if self._mul >= 0]
        for at, node in enumerate(nodes):
            values = [x for x in nodes[:at] if x.opcode >= 0 and x.opcode not in self._tests]
            for place, constant in enumerate(node.operands):
                for value in (*self._leaves, *squares, *values[-3:]) * (type(constant) is float):
                    step = Node(self._mad, (value, 0.0, constant))
                    roots.append(replaced(nodes, node, self._with(node, place, step)))
        return roots

    def shortened(self, root: Node) -> list[Node]:
        """Every way to skip one instruction, or to put a constant in place of one."""
        nodes, roots = walk(root), []
        for node in (x for x in nodes if x.opcode not in self._tests):
            numbers = [x for x in node.operands if type(x) is float]
            for operand in node.operands:
                if type(operand) is Node and operand.opcode not in self._tests:
                    roots.append(replaced(nodes, node, operand))
            for reader in nodes if numbers else ():
                if node in reader.operands and reader.opcode in self._own:
                    fixed = self._with(reader, reader.operands.index(node), numbers[-1])
                    roots.append(replaced(nodes, reader, fixed))
        return roots

    def _scale(self, node: Node, _: list[Node]) -> Node:
        return Node(self._mad, (node, 1.0, 0.0))

    def _with(self, node: Node, place: int, operand: Operand) -> Node:
        operands = [*node.operands[:place], operand, *node.operands[place + 1 :]]
        return Node(node.opcode, operands) if any(type(x) is Node for x in operands) else node

    def _raise_degree(self, node: Node, earlier: list[Node]) -> Node:
        """A constant becomes a line in some value, as in a step of Horner's rule."""
        rng, places = self._rng, [at for at, x in enumerate(node.operands) if type(x) is float]
        if not places:
            return self._scale(node, earlier)
        value, draw, place = rng.choice(earlier), rng.random(), rng.choice(places)
        if draw < 0.3 and self._mul >= 0:
            value = Node(self._mul, (value, value))
        elif draw < 0.4 and self._abs >= 0:
            value = Node(self._abs, (value,))
        return self._with(node, place, Node(self._mad, (value, 0.0, node.operands[place])))

    def _wrap(self, node: Node, earlier: list[Node]) -> Node:
        draw = self._rng.random()
        if draw < 0.3 and self._mul >= 0:
            return Node(self._mul, (node, self._rng.choice([node, node, *earlier[-2:]])))
        unit = self._unit(node, earlier)
        return self._affine(unit) if draw < 0.7 else unit

    def _add_term(self, node: Node, earlier: list[Node]) -> Node:
        term = self._rng.choice(earlier)
        term = self._unit(term, earlier) if self._rng.random() < 0.6 else term
        return Node(self._mad, (term, _SMALL, node))

    def _rewire(self, node: Node, earlier: list[Node]) -> Node:
        rng = self._rng
        if node.opcode not in self._own:
            return node
        operand = rng.choice(earlier) if rng.random() < 0.7 else self._number()
        return self._with(node, rng.randrange(len(node.operands)), operand)

    def _retype(self, node: Node, earlier: list[Node]) -> Node:
        rng, operands = self._rng, node.operands
        if node.opcode not in self._own:
            return node
        if node.opcode == self._mul and rng.random() < 0.6:
            return Node(self._mad, (*operands, rng.choice((0.0, 0.0, *earlier))))
        if node.opcode == self._add and rng.random() < 0.6:
            return Node(self._mad, (operands[0], 1.0, operands[1]))
        if len(operands) == 3 and self._by_arity[2] and rng.random() < 0.5:
            operands = (operands[0], rng.choice(operands[1:]))
        opcode = rng.choice(self._by_arity[len(operands)])
        return Node(opcode, operands) if any(type(x) is Node for x in operands) else node

    def _skip(self, node: Node, earlier: list[Node]) -> Node:
        operands = [x for x in node.operands if type(x) is Node and x.opcode not in self._tests]
        return self._rng.choice(operands or [node])

    def _shake(self, node: Node, _: list[Node]) -> Node:
        return node.reading([self._number() if type(x) is float else x for x in node.operands])

    def _branch(self, node: Node, earlier: list[Node]) -> Node:
        """Another value takes over on one side of zero."""
        rng = self._rng
        other = rng.choice(earlier) if rng.random() < 0.5 else self._affine(rng.choice(earlier))
        if not self._can_select or rng.random() < 0.5:
            binary = self._by_arity[2]
            return Node(rng.choice(binary), (node, other)) if binary else node
        test = Node(self._above, (rng.choice(self._leaves), Constant(0)))
        return Node(self._select, (*rng.sample([node, other], 2), test))
