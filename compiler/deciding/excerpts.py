"""Cuts out the part of a graph that a decision bears on, so that only that is planned again."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..graph.buffers import Buffer
from ..graph.graph import Graph
from ..graph.nodes import Attention, Call, Empty, Node, Origin
from ..pipeline import fuse_prepared, schedule
from ..scheduling.learned.chooser import Chooser
from ..target import Targets
from .estimates import Estimator, kernels_in
from .survey import Place, Survey

_LONGEST_RUN = 6  # of one decision's places that touch each other, as a residual stream's do


class Excerpts:
    """An excerpt has whole kernels of the rule's plan, so all that crosses its edge is stored."""

    def __init__(
        self, survey: Survey, agent: Chooser, estimator: Estimator, targets: Targets
    ) -> None:
        self.survey, self._agent, self._estimator, self._targets = survey, agent, estimator, targets
        self._graph = graph = survey.graph
        numbered = (
            dataclasses.replace(node, origins=(Origin("", number),))
            for number, node in enumerate(graph.steps)
        )
        agent.told = survey.changed([])
        agent.begin()
        regions = fuse_prepared(graph.with_steps(numbered), agent, targets)
        schedules = schedule(regions, agent, targets)
        self.kernels = list(kernels_in(schedules, agent))
        self.rule_seconds = sum(estimator.kernel(*kernel) for kernel in self.kernels)
        self._kernels_of = defaultdict[int, set[int]](set)  # by array, as is the next
        self._loaded_by = defaultdict[int, set[int]](set)
        for number, (kernel, _) in enumerate(self.kernels):
            for node in self._nodes_in(number):
                for buffer in node.outputs:
                    self._kernels_of[buffer.id].add(number)
            for buffer in kernel.inputs:
                self._loaded_by[buffer.id].add(number)
        calls = (node for node in graph.steps if isinstance(node, Call))
        self._handed_on = graph.results.union(*(call.inputs for call in calls))

    def _nodes_in(self, kernel: int) -> list[Node]:
        return [self._graph.steps[origin.step] for origin in self.kernels[kernel][0].origins]

    def around(self, arrays: Iterable[int]) -> Graph:
        """The kernels that compute these arrays."""
        return self.of_kernels({number for array in arrays for number in self._kernels_of[array]})

    def of_kernels(self, kernels: set[int]) -> Graph:
        """A graph whose inputs are what they load."""
        own = {node for number in kernels for node in self._nodes_in(number)}
        nodes = [node for node in self._graph.steps if node in own]
        made = dict.fromkeys(buffer for node in nodes for buffer in node.outputs)
        read = dict.fromkeys(buffer for node in nodes for buffer in node.inputs)
        outputs = (
            buffer.view
            for buffer in made
            if buffer in self._handed_on
            or self._loaded_by[buffer.id] - kernels
            or buffer not in read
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


def _with_statistics(node: Node, inputs: Mapping[Buffer, Buffer]) -> Node:
    if not isinstance(node, Attention):
        return node
    return dataclasses.replace(node, statistics=tuple(inputs.get(x, x) for x in node.statistics))
