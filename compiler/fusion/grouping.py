"""Puts a graph's loops into regions, in an order in which those can run."""

import math
from collections import Counter

from ..graph.buffers import Buffer, variables_of
from ..graph.graph import Graph
from ..graph.nodes import Empty, Loop, Map, Node, Reduce, Scan, Write
from .choices import Agent, Rows
from .groups import Group, alone, loads_of, reading_order, writing_order
from .regions import Regions
from .work import bytes_moved, families_of, instruction_count

_MOST_MEMBERS, _MOST_INSTRUCTIONS, _MOST_TRIES = 48, 3000, 4
_COEFFICIENT_USES = 64
_SMALL = 1 << 20  # points of a reduction that takes about as long as its launch
_WIDE_WINDOW = 16  # taps


def widest_uses(graph: Graph) -> Counter[Buffer]:
    """The largest space that each array's elements go into."""
    widest = Counter[Buffer]()
    for node in reversed(graph.steps):
        reach = math.prod(node.space) if isinstance(node, Loop) else 1
        if isinstance(node, Map):
            reach = max(reach, widest[node.output])
        for buffer in node.inputs:
            widest[buffer] = max(widest[buffer], reach)
    return widest


def coefficients_first(graph: Graph) -> Graph:
    """Left in place, those of a batch norm would part a kernel from the map that follows it."""
    widest = widest_uses(graph)
    early: dict[Buffer, Node] = {}
    for node in graph.steps:
        if isinstance(node, Map):
            is_small = math.prod(node.space) * _COEFFICIENT_USES <= widest[node.output]
            if is_small and all(x in early or x.position is not None for x in node.inputs):
                early[node.output] = node
    return graph.with_steps(dict.fromkeys([*early.values(), *graph.steps]))


def _has_wide_window(node: Loop) -> bool:
    families = families_of(loads_of(node)).values()
    return isinstance(node, Map) and max(map(len, families), default=0) >= _WIDE_WINDOW


def _is_transposing_pack(node: Loop) -> bool:
    if not isinstance(node, Map) or not node.serves:
        return False
    orders = reading_order(node), writing_order(node)
    read, written = ([axis for axis in order if node.space[axis] > 1][-1:] for order in orders)
    return read != written


def _spreads_across(node: Loop, group: Group) -> bool:
    """Whether a large map only broadcasts, with the rows' results side by side in its output."""
    points, accesses = math.prod(node.space), loads_of(node)
    if points <= _SMALL or any(bytes_moved(access) >= points for access in accesses):
        return False
    *_, fastest = (axis for axis in writing_order(node) if node.space[axis] > 1)
    results = {member.output for member in group.members}
    variable = variables_of(node.space)[fastest]
    return any(buffer in results and variable in at.variables for buffer, at in accesses)


def _may_join(node: Loop, group: Group, agent: Agent) -> bool:
    anchor = group.anchor
    if not agent.fuses():
        return False
    if node.axes and not anchor.axes and any(map(_has_wide_window, group.members)):
        return False  # Only in a kernel of maps do a thread's elements share their loads.
    if anchor.axes and _has_wide_window(node):
        return False
    if (node.axes or anchor.axes) and any(map(_is_transposing_pack, (node, *group.members))):
        return False  # On a reduction's grid, its stores would lie far apart.
    is_whole = not node.axes and math.prod(node.space) == math.prod(anchor.space)
    if not is_whole or not anchor.axes or isinstance(anchor, Scan) or anchor.serves:
        return True
    along = reading_order(anchor)[-1] in anchor.axes
    if along and _spreads_across(node, group):
        return False  # Each row would store a column, and a kernel of its own reads little.
    largest = max(loads_of(anchor), key=bytes_moved, default=None)
    size = largest.buffer.type.size if largest else 4
    return agent.finishes(Rows(group.row.size, group.column.size, along, size))


class _Steps:
    """Each loop joins the first group that it can, after all that it must follow."""

    def __init__(self, agent: Agent) -> None:
        self.steps: list[Group | Node] = []
        self._agent = agent
        self._written_at: dict[Buffer, int] = {}
        self._last_read_at: dict[Buffer, int] = {}
        self._instructions = Counter[int]()
        self._small_reductions: dict[object, int] = {}  # by the step before them, and their axes

    def _candidates(self, node: Loop) -> list[int]:
        """The earliest step that it may join, and the later ones that read what it reads."""
        earliest = max((self._written_at.get(buffer, -1) for buffer in node.inputs), default=-1)
        if base := node.output.base:
            last_read = self._last_read_at.get(base.memory, -1)
            earliest = max(earliest, self._written_at.get(base, -1) + 1, last_read)
        readers = {self._last_read_at.get(buffer, -1) for buffer in node.inputs}
        return [earliest, *sorted(at for at in readers if at > earliest)][:_MOST_TRIES]

    def _join(self, node: Loop) -> int:
        """Small reductions of one kernel's results share a kernel, though they share no data."""
        own, candidates = instruction_count(node.body), self._candidates(node)
        key = candidates[0], node.space, node.axes
        is_small = isinstance(node, Reduce) and math.prod(node.space) <= _SMALL and key[0] >= 0
        sibling = self._small_reductions.get(key) if is_small else None
        for at in candidates if sibling is None else [*candidates, sibling]:
            group = self.steps[at] if 0 <= at < len(self.steps) else None
            if not isinstance(group, Group) or group.anchor.device != node.device:
                continue
            is_light = self._instructions[at] + own <= _MOST_INSTRUCTIONS
            may_join = is_light and len(group.members) < _MOST_MEMBERS
            if not may_join or not _may_join(node, group, self._agent):
                continue
            if new := group.joined_by(node, must_share=at != sibling):
                self.steps[at] = new
                break
        else:
            at = len(self.steps)
            self.steps.append(alone(node))
            if is_small:
                self._small_reductions[key] = at
        self._instructions[at] += own
        return at

    def add(self, node: Node) -> None:
        if isinstance(node, Loop):
            at = self._join(node)
        else:
            at = len(self.steps)
            self.steps.append(node)
        self._written_at |= dict.fromkeys(node.outputs, at)
        for buffer in node.inputs:
            self._last_read_at[buffer] = max(self._last_read_at.get(buffer, -1), at)


def grouped(graph: Graph, agent: Agent) -> Regions:
    builder = _Steps(agent)
    regions: list[Node] = []
    # Writes come last, so that all else sees the inputs as they came.
    for node in sorted(graph.steps, key=lambda node: isinstance(node, Write)):
        if isinstance(node, Empty):
            regions.append(node)
        elif not isinstance(node, Loop) or all(node.space):
            builder.add(node)
    stored = set(graph.results)
    for step in builder.steps:
        members = step.members if isinstance(step, Group) else [step]
        own = {buffer for node in members for buffer in node.outputs}
        stored.update(buffer for node in members for buffer in node.inputs if buffer not in own)
    for step in builder.steps:
        if not isinstance(step, Group):
            regions.append(step)
        elif (region := step.region(stored)).outputs:
            regions.append(region)
    return Regions(tuple(regions), graph.outputs, graph.num_inputs)
