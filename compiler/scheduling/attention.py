"""Makes each node of attention one kernel."""

from ..codegen.attention import attention_kernel
from ..codegen.kernels import Launch
from ..fusion.groups import sources
from ..fusion.work import Target
from ..graph.expressions import TRUE
from ..graph.nodes import ATTENTION, FUSED, Graph, Node
from ..graph.operators.attention import Attention
from .rule import Rule


def with_attention_fused(
    graph: Graph, nodes: list[Node], agent: Rule, targets: dict[str, Target]
) -> list[Node]:
    found = []
    for node in nodes:
        if node.kind == ATTENTION:
            problem: Attention = node.detail
            graph.device, target, start = node.device, targets[node.device], len(graph.nodes)
            results = [x for x in graph.nodes[node.rank : node.rank + 4] if x.base is node]
            sweep, given = agent.sweep(problem, target), set(sources(node))
            kernel, arrays = attention_kernel(graph, node, results, sweep, target)
            size = sum(x.storage_size * x.type.size for x in (*given, *results))
            about = list(node.origins), sweep.describe(problem), size, problem
            node.detail = Launch(
                kernel, arrays, *about, (), problem.multiplications, problem.precision
            )
            read = sorted(given.union(arrays).difference(results), key=lambda x: x.rank)
            node.kind, node.body, node.views = FUSED, TRUE, tuple(x.view for x in read)
            for new in graph.nodes[start:]:
                new.origins, new.helps = node.origins, problem
                found.append(new)
        found.append(node)
    return found
