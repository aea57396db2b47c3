"""Cuts out the part of a graph that a decision bears on, so that only that is planned again."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..fusion.inlining import latest_matmuls
from ..graph.buffers import Buffer
from ..graph.graph import Graph
from ..graph.nodes import Attention, Call, Empty, Node, Origin
from ..pipeline import fuse_prepared, schedule
from ..scheduling.learned.chooser import Chooser
from ..target import Targets
from .estimates import Estimator, kernels_in
from .survey import Place, Survey

_LONGEST_RUN = 6  # of one decision's places that touch each other, as a residual stream's do
_LARGEST_PART = 32  # stored nodes


class Part(NamedTuple):
    """Some stored nodes, with the maps that the rule computes inside them."""

    nodes: Collection[Node]
    loaded: Collection[Buffer]


def _parts_between_matmuls(survey: Survey) -> Iterator[Part]:
    """Each matmul with its followers. Few kernels cross from one such part to another."""
    latest, groups = latest_matmuls(survey.by_rule), defaultdict[Node | None, list[Node]](list)
    for node in survey.by_rule.steps:
        if node.outputs and not isinstance(node, Call):
            groups[latest.get(node)].append(node)
    for group in groups.values():
        for first in range(0, len(group), _LARGEST_PART):
            stored = group[first : first + _LARGEST_PART]
            yield Part(survey.nodes_behind(stored), {x for node in stored for x in node.inputs})


class Excerpts:
    """An excerpt has whole parts, so all that crosses its edge is stored.

    The default parts need no plan of the whole graph.
    """

    def __init__(
        self,
        survey: Survey,
        agent: Chooser,
        estimator: Estimator,
        targets: Targets,
        parts: Iterable[Part] | None = None,
    ) -> None:
        self.survey, self._agent, self._estimator, self._targets = survey, agent, estimator, targets
        self._graph = graph = survey.graph
        self._parts = list(_parts_between_matmuls(survey) if parts is None else parts)
        self._parts_of = defaultdict[int, set[int]](set)  # by array, as is the next
        self._loaded_by = defaultdict[int, set[int]](set)
        for number, part in enumerate(self._parts):
            for buffer in (buffer for node in part.nodes for buffer in node.outputs):
                self._parts_of[buffer.id].add(number)
            for buffer in part.loaded:
                self._loaded_by[buffer.id].add(number)
        calls = (node for node in graph.steps if isinstance(node, Call))
        self._handed_on = graph.results.union(*(call.inputs for call in calls))

    def around(self, arrays: Iterable[int]) -> Graph:
        """The parts that compute these arrays."""
        return self.of_parts({number for array in arrays for number in self._parts_of[array]})

    def of_parts(self, parts: set[int]) -> Graph:
        """A graph whose inputs are what they load."""
        own = {node for number in parts for node in self._parts[number].nodes}
        nodes = [node for node in self._graph.steps if node in own]
        made = dict.fromkeys(buffer for node in nodes for buffer in node.outputs)
        read = dict.fromkeys(buffer for node in nodes for buffer in node.inputs)
        outputs = (
            buffer.view
            for buffer in made
            if buffer in self._handed_on or self._loaded_by[buffer.id] - parts or buffer not in read
        )
        bases = {buffer.base for buffer in made}
        given = [buffer for buffer in read if buffer not in made and buffer.position is None]
        inputs = {
            buffer: dataclasses.replace(buffer, position=position, base=None)
            for position, buffer in enumerate(given, self._graph.num_inputs)
            if buffer not in bases
        }
        empty = [Empty(output=buffer) for buffer in given if buffer in bases]
        steps = *empty, *(_with_statistics(node, inputs) for node in nodes)
        count = self._graph.num_inputs + len(given)
        return Graph(steps, tuple(outputs), count).with_buffers(inputs)

    def run_of(self, number: int) -> list[Place]:
        """A decision's middle place, with those of its others that touch it, directly or not."""
        own = self.survey.places[number]
        indices = [len(own) // 2]
        for index in indices:
            touching = self.survey.touching([own[index]])
            indices += [at for other, at in touching if other == number and at not in indices]
        return [own[index] for index in indices[:_LONGEST_RUN]]

    def changes(self, number: int, earlier: Mapping[int, int]) -> list[float]:
        """The seconds that each of a decision's actions adds, after other decisions' actions."""
        survey, run = self.survey, self.run_of(number)
        others = [
            (survey.places[other][index], action)
            for other, index in survey.touching(run)
            if (action := earlier.get(other)) and other != number
        ]
        places = *run, *(place for place, _ in others)
        graph = self.around(array for place in places for array in place.touched)
        before = [place.changes[action] for place, action in others]

        def seconds(action: int) -> float:
            own = [place.changes[action] for place in run if action]
            self._agent.told = survey.changed([*before, *own])
            return self._estimator.seconds(graph, self._agent, self._targets)

        times = [seconds(action) for action in survey.decisions[number].actions]
        return [(time - times[0]) * len(survey.places[number]) / len(run) for time in times]

    def best(self, number: int, others: Mapping[int, int]) -> int:
        """A decision's quickest action."""
        added = self.changes(number, others)
        return self.survey.decisions[number].actions[added.index(min(added))]


class KernelExcerpts(Excerpts):
    """Its parts are the `kernels` of the rule's plan."""

    def __init__(
        self, survey: Survey, agent: Chooser, estimator: Estimator, targets: Targets
    ) -> None:
        steps = survey.graph.steps
        numbered = (
            dataclasses.replace(node, origins=(Origin("", number),))
            for number, node in enumerate(steps)
        )
        agent.told = survey.changed([])
        agent.begin()
        regions = fuse_prepared(survey.graph.with_steps(numbered), agent, targets)
        self.kernels = list(kernels_in(schedule(regions, agent, targets), agent))
        self.rule_seconds = sum(estimator.kernel(*kernel) for kernel in self.kernels)
        parts = (
            Part([steps[origin.step] for origin in kernel.origins], kernel.inputs)
            for kernel, _ in self.kernels
        )
        super().__init__(survey, agent, estimator, targets, parts)


def _with_statistics(node: Node, inputs: Mapping[Buffer, Buffer]) -> Node:
    if not isinstance(node, Attention):
        return node
    return dataclasses.replace(node, statistics=tuple(inputs.get(x, x) for x in node.statistics))
