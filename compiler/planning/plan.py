"""From a graph to its steps: kernels and calls, in the order in which they run."""

from collections.abc import Collection
from typing import NamedTuple

from ...grammar.kernels import Kernel
from ..graph.nodes import CALL, INPUT, RESULT, SCATTER, WRITE, Graph, Node
from ..schedules.builder import build
from ..schedules.work import Target, bytes_moved, weight
from .choices import Rule
from .groups import Group, alone
from .inlining import sources, stored_nodes

_MOST_MEMBERS, _MOST_WEIGHT, _MOST_TRIES = 48, 3000, 4


class Launch(NamedTuple):
    kernel: Kernel
    arrays: list[Node]
    operations: list[str]
    schedule: str
    bytes_moved: int


def _grouped(nodes: list[Node], agent: Rule) -> list[Group | Node]:
    """Each node joins the first kernel that it can, after all that it must follow."""
    steps: list[Group | Node] = []
    position: dict[Node, int] = {}  # of the step that makes each array
    last_read: dict[Node, int] = {}
    weights: dict[int, int] = {}
    for node in nodes:
        given = sources(node)
        if node.kind in (INPUT, RESULT) or node.kind != CALL and not all(node.space):
            position[node] = position[node.base] if node.base else -1
            continue
        earliest = max((position[x] for x in given), default=-1)
        if node.kind in (SCATTER, WRITE):
            assert node.base
            earliest = max(earliest, position[node.base] + 1, last_read.get(node.memory, -1))
        tried = [
            earliest,
            *sorted({last_read[x] for x in given if last_read.get(x, -1) > earliest}),
        ]
        own, at = weight(node.body), len(steps)
        for n in tried[:_MOST_TRIES] if node.kind != CALL else ():
            group = steps[n] if 0 <= n < len(steps) else None
            if not isinstance(group, Group) or group.anchor.device != node.device:
                continue
            has_room = len(group.members) < _MOST_MEMBERS and weights[n] + own <= _MOST_WEIGHT
            if has_room and agent.fuses() and (joined := group.joined_by(node)):
                steps[n], at = joined, n
                break
        else:
            steps.append(node if node.kind == CALL else alone(node))
        position[node], weights[at] = at, weights.get(at, 0) + own
        for source in given:
            last_read[source] = max(last_read.get(source, -1), at)
    return steps


def plan(
    graph: Graph, outputs: Collection[Node], agent: Rule, target: dict[str, Target]
) -> list[Launch | Node]:
    """A step that is a node is a call. `target` describes each device. The graph is used up."""
    nodes = stored_nodes(graph, outputs, agent, target)
    nodes.sort(key=lambda node: node.kind == WRITE)  # All else sees the inputs as they came.
    steps, stored = _grouped(nodes, agent), {x.memory for x in outputs}
    for step in steps:
        members = step.members if isinstance(step, Group) else [step]
        stored.update(x.memory for node in members for x in sources(node) if x not in members)
    planned: list[Launch | Node] = []
    for step in steps:
        if isinstance(step, Node):
            planned.append(step)
        elif (work := step.work(stored)).stores:
            schedule = agent.schedule(work, target[step.anchor.device])
            operations = list(dict.fromkeys(x for node in step.members for x in node.origins))
            moved = sum(map(bytes_moved, work.accesses))
            planned.append(
                Launch(*build(work, schedule), operations, schedule.describe(work), moved)
            )
    return planned
