"""Makes each node of attention one kernel."""

from ..graph.attention import Attention
from ..graph.expressions import TRUE
from ..graph.nodes import ATTENTION, FUSED, Graph, Node
from ..schedules.attention import attention_kernel
from ..schedules.work import Target
from .choices import Rule
from .groups import sources
from .launches import Launch


def with_attention_fused(
    graph: Graph, nodes: list[Node], agent: Rule, targets: dict[str, Target]
) -> list[Node]:
    found = []
    for node in nodes:
        if node.kind == ATTENTION:
            form: Attention = node.detail
            graph.device, target, start = node.device, targets[node.device], len(graph.nodes)
            results = [x for x in graph.nodes[node.rank : node.rank + 4] if x.base is node]
            sweep, given = agent.sweep(form, target), set(sources(node))
            kernel, arrays = attention_kernel(graph, node, results, sweep, target)
            size = sum(x.span * x.type.size for x in (*given, *results))
            about = list(node.origins), sweep.describe(form), size, form
            node.detail = Launch(kernel, arrays, *about, (), form.multiplications, form.precision)
            read = sorted(given.union(arrays).difference(results), key=lambda x: x.rank)
            node.kind, node.body, node.views = FUSED, TRUE, tuple(x.view for x in read)
            for new in graph.nodes[start:]:
                new.origins, new.helps = node.origins, form
                found.append(new)
        found.append(node)
    return found
