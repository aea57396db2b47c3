"""From a graph to its steps: kernels and calls, in the order in which they run."""

import math
from collections import Counter
from collections.abc import Collection

from .codegen.kernels import Launch
from .codegen.loops import build
from .fusion.grouping import grouped, stored_by
from .fusion.groups import Group, alone, sources
from .fusion.in_place import scatter_in_place
from .fusion.inlining import stored_nodes
from .fusion.splitting import split
from .fusion.work import Target
from .graph.nodes import FUSED, INPUT, MAP, WRITE, Graph, Node
from .scheduling.attention import with_attention_fused
from .scheduling.matmuls import with_products_fused
from .scheduling.rule import Rule
from .scheduling.windows import windows_of

_COEFFICIENT_USES = 64


def _launch(group: Group, stored: set[Node], agent: Rule, target: Target) -> Launch | None:
    if not (work := group.work(stored)).stores:
        return None
    moved, note = work.bytes_moved, ""
    agent = Rule() if group.anchor.helps else agent
    if group.is_one_map and (
        windows := windows_of(group.anchor.space, group.stores(stored, on_grid=False))
    ):
        if max(block := agent.block(windows, target)) > 1:
            work = windows.in_blocks(block, group.order)
            note = f", in blocks of {' x '.join(str(x) for x in block if x > 1)}"
    schedule = agent.schedule(work, target)
    operations = list(dict.fromkeys(x for node in group.members for x in node.origins))
    about = operations, schedule.describe(work) + note, moved, group.anchor.helps or work
    return Launch(*build(work, schedule), *about)


def _widest(nodes: list[Node]) -> Counter[Node]:
    """The largest space that each one's results go into."""
    widest = Counter[Node]()
    for node in reversed(nodes):
        for source in sources(node):
            own = max(math.prod(node.space), widest[node] * (node.kind == MAP))
            widest[source] = max(widest[source], own)
    return widest


def _coefficients_first(nodes: list[Node]) -> list[Node]:
    """Left in place, those of a batch norm would part a kernel from the map that follows it."""
    widest, early = _widest(nodes), dict[Node, None]()
    for node in nodes:
        is_small = node.kind == MAP and math.prod(node.space) * _COEFFICIENT_USES <= widest[node]
        if node.kind == INPUT or is_small and all(x in early for x in sources(node)):
            early[node] = None
    return [*(early | dict.fromkeys(nodes))]


def _in_parts(
    graph: Graph, nodes: list[Node], agent: Rule, targets: dict[str, Target]
) -> list[Node]:
    widest, found = _widest(nodes), []
    for node in nodes:
        if node.axes and all(node.space):
            work, is_spread = alone(node).work({node}), widest[node] >= math.prod(node.space)
            parts = (Rule() if node.helps else agent).parts(work, targets[node.device], is_spread)
            found += split(graph, node, parts) if parts > 1 else []
        found.append(node)
    return found


def plan(
    graph: Graph, outputs: Collection[Node], agent: Rule, target: dict[str, Target]
) -> list[Launch | Node]:
    """A step that is a node is a call. `target` describes each device. The graph is used up."""
    agent.begin()
    scatter_in_place(graph, outputs)
    nodes = with_attention_fused(graph, stored_nodes(graph, outputs, agent), agent, target)
    nodes = with_products_fused(graph, nodes, outputs, agent, target)
    nodes = _in_parts(graph, _coefficients_first(nodes), agent, target)
    nodes.sort(key=lambda node: node.kind == WRITE)  # All else sees the inputs as they came.
    steps = grouped(nodes, agent)
    stored, planned = stored_by(steps) | {x.memory for x in outputs}, list[Launch | Node]()
    for step in steps:
        if isinstance(step, Node):
            planned.append(step.detail if step.kind == FUSED else step)
        elif launch := _launch(step, stored, agent, target[step.anchor.device]):
            planned.append(launch)
    return planned
