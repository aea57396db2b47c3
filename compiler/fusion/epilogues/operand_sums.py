"""Finds the sums of a matmul's operand along k, as a bias gradient is of a weight gradient's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...graph.buffers import placed_at, variables_of
from ...graph.expressions import Expr
from ...graph.graph import Graph
from ...graph.indices import Index, Variable, dense_strides, linearize
from ...graph.nodes import Loop, Matmul, Node, Reduce
from ..groups import grid_of, reading_order, spread


class OperandSum(NamedTuple):
    node: Reduce
    is_b: bool
    dependents: frozenset[Node]  # All are small, so they can wait for the matmul.

    @property
    def line(self) -> Index:
        """The operand's line, in the node's own indices."""
        kept = _axes(self.node)[0]
        variables = [variables_of(self.node.space)[axis] for axis in kept]
        strides = dense_strides([variable.size for variable in variables])
        return linearize([variable.index for variable in variables], strides)


def _axes(node: Reduce) -> tuple[list[int], list[int]]:
    """The kept ones and the summed ones, each with the fastest last."""
    order = reading_order(node)
    return [x for x in order if x not in node.axes], [x for x in order if x in node.axes]


def _sides(matmul: Matmul) -> Iterator[tuple[Expr, Variable, Variable, bool]]:
    """Each operand that is one matrix, with its line, its k and whether it is B."""
    problem = matmul.problem
    if problem.is_plain_matmul and problem.batch == problem.groups == 1:
        _, line, k, *_ = problem.b_variables
        yield matmul.b, line, k, True
        if not matmul.unfolding:
            _, k, *_, line = problem.a_variables
            yield matmul.a, line, k, False


def _sums(node: Reduce, operand: Expr, line: Variable, k: Variable) -> bool:
    if node.op != "add" or grid_of(node) != (line.size, k.size):
        return False
    kept, summed = _axes(node)
    at = spread(line.index, node.space, kept) | spread(k.index, node.space, summed)
    indices = [at[axis] for axis in range(len(node.space))]
    return placed_at(node.body, variables_of(node.space), indices) is operand.widened


def _small_dependents(graph: Graph, node: Reduce) -> frozenset[Node] | None:
    """With the node itself. It is None if any is larger than the node's result."""
    found: list[Loop] = [node]
    for each in found:
        for reader in graph.readers[each.output]:
            if not isinstance(reader, Loop) or math.prod(reader.space) > node.output.storage_size:
                return None
            if reader not in found:
                found.append(reader)
    return frozenset(found)


def _sums_of(graph: Graph, matmul: Matmul) -> Iterator[OperandSum]:
    """Only of 16-bit operands, since TMA rounds those in TF32."""
    for operand, line, k, is_b in _sides(matmul):
        if operand.op != "load" or operand.type.bits != 16 or operand.arguments[1].step(line) != 1:
            continue
        for node in graph.readers[operand.arguments[0]]:
            if isinstance(node, Reduce) and _sums(node, operand, line, k):
                if dependents := _small_dependents(graph, node):
                    yield OperandSum(node, is_b, dependents)


def operand_sums(graph: Graph) -> dict[Matmul, OperandSum]:
    """At most one for each matmul, and none where sizes vary."""
    found: dict[Matmul, OperandSum] = {}
    taken: set[Node] = set()
    for matmul in (node for node in graph.steps if isinstance(node, Matmul) and not graph.formulas):
        if each := next((x for x in _sums_of(graph, matmul) if x.node not in taken), None):
            found[matmul] = each
            taken.add(each.node)
    return found
