"""Finds the matmuls whose results may be attention's scores, and the functions of those."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...graph.buffers import Buffer, placed_at, variables_of
from ...graph.expanding import expander
from ...graph.expressions import Expr
from ...graph.graph import Graph
from ...graph.indices import ZERO, Index, Indices, delinearize, linearize
from ...graph.nodes import Map, Matmul, Node, Reduce, buffer_of
from ...graph.problems import PRECISIONS, AttentionProblem, coordinate
from ...graph.terms import rewriter, walk
from ..work import instruction_count
from .softmaxes import (
    Softmax,
    softmaxes_in,
    unrounded,
)

WIDEST_HEAD, _MOST_SCORES, _MOST_INSTRUCTIONS = 512, 2, 400
Sources = dict[Buffer, frozenset[Matmul]]


class NoChainError(Exception):
    """The nodes stay as they are."""


def insist(holds: object) -> None:
    if not holds:
        raise NoChainError


class Use(NamedTuple):
    """A matmul, one of whose operands has an element for each score."""

    matmul: Matmul
    is_b: bool

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, that operand's lines, the terms of a sum, and the other operand's lines."""
        batch, *lines = self.matmul.problem.shape
        own, other = lines if self.is_b else lines[::-1]
        return batch, own, self.matmul.problem.channels, other


def _operand(matmul: Matmul, is_b: bool, sample: Index, line: Index, k: Index) -> Expr:
    if is_b:
        return placed_at(matmul.b, matmul.problem.b_variables, (sample, line, k, ZERO))
    return placed_at(matmul.a, matmul.problem.a_variables, (sample, k, line))


def _is_plain(node: Node) -> bool:
    return isinstance(node, Matmul) and node.problem.is_plain_matmul


def elements_of(buffer: Buffer) -> int:
    return math.prod(buffer.shape)


def sources_of(graph: Graph) -> Sources:
    """For each array that may be scores or an elementwise function of some, their matmuls."""
    sources: Sources = {}
    for node in graph.steps:
        if isinstance(node, Matmul) and _is_plain(node) and node.problem.channels <= WIDEST_HEAD:
            sources[node.output] = frozenset([node])
        elif isinstance(node, Map):
            alike = (
                x for x in node.inputs if x in sources and elements_of(x) == math.prod(node.space)
            )
            matmuls = frozenset[Matmul]().union(*map(sources.__getitem__, alike))
            if 0 < len(matmuls) <= _MOST_SCORES:
                sources[node.output] = matmuls
    return sources


def groups_of(graph: Graph, sources: Sources) -> Iterable[tuple[frozenset[Matmul], list[Use]]]:
    """Some scores' matmuls, with all the matmuls that sum by functions of them."""
    groups: dict[frozenset[Matmul], list[Use]] = {}
    for matmul in (node for node in graph.steps if isinstance(node, Matmul) and _is_plain(node)):
        for use, operand in ((Use(matmul, False), matmul.a), (Use(matmul, True), matmul.b)):
            buffer = buffer_of(operand) if operand.op == "read" else None
            if buffer in sources and elements_of(buffer) == math.prod(use.sizes[:3]):
                scores, uses = sources[buffer], [use]
                for other in [other for other in groups if other & scores]:
                    scores, uses = scores | other, groups.pop(other) + uses
                groups[scores] = uses
    return groups.items()


class Weight(NamedTuple):
    """One use, in the variables of a node of attention."""

    use: Use
    value: Expr
    summed: Expr
    pairs: tuple[tuple[Expr, Expr], ...]  # of each of the group's scores
    at: Indices  # in the first score's matmul: the element that a pair of lines stands for


class Scores:
    """Those of one group's matmuls, and the maps that follow from them element by element."""

    def __init__(
        self, graph: Graph, sources: Sources, matmuls: frozenset[Matmul], uses: Sequence[Use]
    ) -> None:
        insist(len(matmuls) <= _MOST_SCORES)
        self._graph, self.sources = graph, sources
        members = [graph.producers[x] for x, own in sources.items() if own <= matmuls]
        self.maps = {node.output: node for node in members if isinstance(node, Map)}
        self._expand = expander(self.maps)
        self.matmuls = sorted(matmuls, key=lambda matmul: matmul.output.id)
        self.passed = {matmul.output for matmul in matmuls}  # arrays that would never be stored
        self._put_logits_first(uses)

    def problem(self, use: Use) -> AttentionProblem:
        batch, held, streamed, width = use.sizes
        depths = tuple(matmul.problem.channels for matmul in self.matmuls)
        precision = use.matmul.problem.precision
        return AttentionProblem(1, batch, held, streamed, depths, (width,), precision)

    def pass_over(self, value: Expr) -> None:
        """Notes the maps that an expression is made from."""
        for buffer in (buffer_of(term) for term in walk(value) if term.op == "read"):
            if buffer in self.maps and buffer not in self.passed:
                self.passed.add(buffer)
                self.pass_over(self.maps[buffer].body)

    def with_scores(
        self, problem: AttentionProblem, value: Expr, found: dict[int, Indices]
    ) -> Expr:
        """Expanded, and with stand-ins for the scores. `found` says where each of those is read."""
        numbers = {matmul.output: number for number, matmul in enumerate(self.matmuls)}

        def replaced(term: Any) -> Any:
            if term.op != "read" or (number := numbers.get(buffer_of(term))) is None:
                return term
            at = term.arguments[0].in_buffer(term.arguments[1])
            insist(found.setdefault(number, at) == at)
            return problem.score(number)

        return rewriter(replaced)(self._expand(value))

    def _pair(self, problem: AttentionProblem, matmul: Matmul, at: Indices) -> tuple[Expr, Expr]:
        _, head, held, streamed, _ = problem.variables
        sample, of_b, of_a = at
        holds_b = of_b.variables <= {head, held} and of_a.variables <= {head, streamed}
        holds_a = of_a.variables <= {head, held} and of_b.variables <= {head, streamed}
        insist((holds_a or holds_b) and sample.variables <= {head})
        insist(PRECISIONS[matmul.problem.precision] is PRECISIONS[problem.precision])
        k = coordinate(matmul.problem.channels).index
        sides = _operand(matmul, False, sample, of_a, k), _operand(matmul, True, sample, of_b, k)
        own, other = map(self._expand, sides if holds_a else sides[::-1])
        return own, other

    def weight(self, use: Use) -> Weight:
        problem, found = self.problem(use), {}
        _, head, held, streamed, _ = (variable.index for variable in problem.variables)
        operand = _operand(use.matmul, use.is_b, head, held, streamed)
        self.pass_over(operand)
        value = self.with_scores(problem, operand, found)
        insist(0 in found and instruction_count(value) <= _MOST_INSTRUCTIONS)
        k = coordinate(use.sizes[3]).index
        summed = self._expand(_operand(use.matmul, not use.is_b, head, k, streamed))
        pairs = tuple(self._pair(problem, self.matmuls[n], found[n]) for n in sorted(found))
        return Weight(use, unrounded(value).to(problem.type), summed, pairs, found[0])

    def along_rows(self, node: Reduce) -> tuple[AttentionProblem, Expr, Any]:
        """Of a reduction along the scores' last axis: its problem, its term, and its pairs."""
        first, keys = self.matmuls[0].problem, node.space[-1]
        depths = tuple(matmul.problem.channels for matmul in self.matmuls)
        rows = math.prod(node.space) // (first.batch * keys)
        problem = AttentionProblem(1, first.batch, rows, keys, depths, (), first.precision)
        point = [variable.index for variable in problem.variables[1:4]]
        at = delinearize(linearize(point, (rows * keys, keys, 1)), node.space)
        body, found = placed_at(node.body, variables_of(node.space), at), {}
        self.pass_over(body)
        term = self.with_scores(problem, body, found)
        pairs = tuple(self._pair(problem, self.matmuls[n], found[n]) for n in sorted(found))
        return problem, term, pairs

    def _put_logits_first(self, uses: Sequence[Use]) -> None:
        """One score gives a gradient its probabilities, and its operands are summed first."""
        for use in uses:
            operand = use.matmul.b if use.is_b else use.matmul.a
            read = {buffer_of(x) for x in walk(self._expand(operand)) if x.op == "read"}
            if len(self.matmuls) > 1 and self.matmuls[0].output not in read:
                self.matmuls.reverse()
                return

    def softmax(self, problem: AttentionProblem, weight: Weight) -> Softmax | None:
        """One along the streamed lines, whose reductions this graph has."""
        streamed = problem.variables[3]

        def body_of(read: Expr, op: str) -> Expr | None:
            node = self._graph.producers.get(buffer_of(read))
            if not isinstance(node, Reduce) or node.op != op or streamed in read.variables:
                return None
            if [node.space[axis] for axis in node.axes] != [streamed.size]:
                return None
            at = [*read.arguments[0].in_buffer(read.arguments[1])]
            at[node.axes[0]] = streamed.index
            body = placed_at(node.body, variables_of(node.space), at)
            self.pass_over(body)
            return self.with_scores(problem, body, {0: weight.at})

        for softmax in softmaxes_in(weight.value) if len(weight.pairs) == 1 else ():
            is_whole = elements_of(buffer_of(softmax.total)) == problem.heads * problem.q_len
            bodies = body_of(softmax.largest, "max"), body_of(softmax.total, "add")
            if is_whole and bodies == (softmax.logit, softmax.exponential):
                return softmax
        return None
