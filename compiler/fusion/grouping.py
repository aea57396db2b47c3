"""Puts nodes into kernels, in an order in which those can run."""

import math
from collections.abc import Sequence

from ..graph.nodes import CALL, EXPORT, FUSED, INPUT, PART, RESULT, SCAN, SCATTER, WRITE, Node
from ..scheduling.rule import Rows, Rule
from .groups import Group, alone, loads_of, reading_order, sources
from .work import bytes_moved, instruction_count

_MOST_MEMBERS, _MOST_INSTRUCTIONS, _MOST_TRIES = 48, 3000, 4


def _may_join(node: Node, group: Group, agent: Rule) -> bool:
    anchor = group.anchor
    if not agent.fuses():
        return False
    is_whole = not node.axes and math.prod(node.space) == math.prod(anchor.space)
    if not is_whole or not anchor.axes or anchor.kind == SCAN or anchor.helps:
        return True
    along = reading_order(anchor)[-1] in anchor.axes
    size = max(loads_of(anchor), key=bytes_moved).node.type.size if loads_of(anchor) else 4
    return agent.finishes(Rows(group.row.size, group.column.size, along, size))


def grouped(nodes: list[Node], agent: Rule) -> list[Group | Node]:
    """Each node joins the first kernel that it can, after all that it must follow."""
    steps: list[Group | Node] = []
    position: dict[Node, int] = {}  # of the step that makes each array
    last_read: dict[Node, int] = {}
    weights: dict[int, int] = {}
    for node in nodes:
        given = [x for x in sources(node) if node.kind != EXPORT or x is not node.base]
        if (
            node.kind in (INPUT, RESULT, PART)
            or node.kind not in (CALL, FUSED)
            and not all(node.space)
        ):
            position[node] = position[node.base] if node.base else -1
            continue
        earliest = max((position.get(x, -1) for x in given), default=-1)
        if node.kind in (SCATTER, WRITE):
            assert node.base
            earliest = max(earliest, position[node.base] + 1, last_read.get(node.memory, -1))
        tried = [
            earliest,
            *sorted({last_read[x] for x in given if last_read.get(x, -1) > earliest}),
        ]
        own, at = instruction_count(node.body), len(steps)
        for n in tried[:_MOST_TRIES] if node.kind not in (CALL, FUSED) else ():
            group = steps[n] if 0 <= n < len(steps) else None
            if not isinstance(group, Group) or group.anchor.device != node.device:
                continue
            has_room = len(group.members) < _MOST_MEMBERS and weights[n] + own <= _MOST_INSTRUCTIONS
            if has_room and _may_join(node, group, agent) and (joined := group.joined_by(node)):
                steps[n], at = joined, n
                break
        else:
            steps.append(node if node.kind in (CALL, FUSED) else alone(node))
        position[node], weights[at] = at, weights.get(at, 0) + own
        for source in given:
            last_read[source] = max(last_read.get(source, -1), at)
    return steps


def stored_by(steps: Sequence[Group | Node]) -> set[Node]:
    """The arrays that pass from one step to another."""
    members = (step.members if isinstance(step, Group) else [step] for step in steps)
    return {x.memory for own in members for node in own for x in sources(node) if x not in own}
