"""The numbers by which a policy knows a node. They are counts, and it sees their logarithms."""

import math
from typing import NamedTuple

from ..fusion.groups import grid_of, loads_of, reading_order
from ..fusion.work import bytes_moved, families_of, instruction_count
from ..graph.buffers import Buffer
from ..graph.graph import Graph
from ..graph.nodes import Attention, Call, Loop, Map, Matmul, Node, Reduce


class NodeFeatures(NamedTuple):
    """All are 0 for a neighbour that does not exist."""

    is_input: int = 0
    is_map: int = 0
    is_reduction: int = 0
    is_other_loop: int = 0  # a scan, a scatter, or a write to an input
    is_matmul: int = 0
    is_attention: int = 0
    is_call: int = 0
    is_result: int = 0  # of the graph
    elements: int = 0  # of its result
    size: int = 0  # of an element
    channels_last: int = 0
    readers: int = 0
    points: int = 0  # of a loop, or the multiplications on the tensor cores
    weight: int = 0  # about the instructions for one point
    loads: int = 0
    bytes_read: int = 0
    taps: int = 0  # of a convolution, or of a loop's widest window
    depth: int = 0  # how many terms a sum has
    along_columns: int = 0  # whether those lie side by side
    filters: int = 0
    groups: int = 0
    stride: int = 0
    is_transposed: int = 0
    is_weight_gradient: int = 0
    is_narrow: int = 0  # whether it multiplies in 16 bits
    alignment: int = 0  # of the channels and filters: the largest power of two in both, up to 64


def _of_loop(node: Loop) -> dict[str, int]:
    loads = loads_of(node)
    return {
        "is_map": isinstance(node, Map),
        "is_reduction": isinstance(node, Reduce),
        "is_other_loop": not isinstance(node, Map | Reduce),
        "points": math.prod(node.space),
        "weight": instruction_count(node.body),
        "loads": len(loads),
        "bytes_read": sum(map(bytes_moved, families_of(loads))),
        "taps": max(map(len, families_of(loads).values()), default=0),
        "depth": grid_of(node)[1] if all(node.space) else 0,
        "along_columns": bool(node.axes) and reading_order(node)[-1] in node.axes,
    }


def _of_matmul(node: Matmul) -> dict[str, int]:
    problem, windows = node.problem, (node.unfolding or node.problem).windows
    return {
        "is_matmul": True,
        "points": problem.multiplications,
        "weight": instruction_count(node.a, node.b),
        "loads": len(node.reads),
        "bytes_read": sum(map(bytes_moved, loads_of(node))),
        "taps": math.prod(window.taps for window in windows),
        "depth": problem.channels,
        "filters": problem.filters,
        "groups": problem.groups,
        "stride": windows[-1].stride,
        "is_transposed": problem.transposed,
        "is_weight_gradient": bool(node.unfolding),
        "is_narrow": "16" in problem.precision,
        "alignment": math.gcd(problem.channels, problem.filters, 64),
    }


def _of_attention(node: Attention) -> dict[str, int]:
    problem = node.problem
    return {
        "is_attention": True,
        "points": problem.multiplications,
        "weight": instruction_count(*(x for pair in node.pairs for x in pair), *node.summed),
        "loads": len(node.reads),
        "depth": problem.kv_len,
        "filters": sum(problem.widths),
        "is_narrow": "16" in problem.precision,
    }


def _of_array(buffer: Buffer, graph: Graph) -> dict[str, int]:
    return {
        "is_result": buffer in graph.results,
        "elements": math.prod(buffer.shape),
        "size": buffer.type.size,
        "channels_last": len(buffer.shape) > 2 and buffer.strides[1] == 1,
        "readers": len(graph.readers[buffer]),
    }


def input_features(buffer: Buffer, graph: Graph) -> NodeFeatures:
    return NodeFeatures(is_input=1, **_of_array(buffer, graph))


def node_features(node: Node, graph: Graph) -> NodeFeatures:
    """The graph's maps have been inlined."""
    own: dict[str, int] = {"is_call": isinstance(node, Call)}
    if isinstance(node, Loop):
        own = _of_loop(node)
    elif isinstance(node, Matmul):
        own = _of_matmul(node)
    elif isinstance(node, Attention):
        own = _of_attention(node)
    return NodeFeatures(**own, **(_of_array(node.outputs[0], graph) if node.outputs else {}))
