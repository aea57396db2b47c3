"""A pass as the input of a graph network."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from ....compiler.deciding.decisions import ACTIONS
from ....compiler.deciding.features import NodeFeatures, input_features, node_features
from ....compiler.deciding.survey import Survey
from ....compiler.fusion.inlining import inlined
from ....compiler.scheduling.rule import Rule

LARGEST = 64.0  # of an observation's logarithms
# A node also says whether the rule stores it, it is being decided or still open, and its action.
_STATE = 3 + ACTIONS


def graph_space() -> spaces.Graph:
    nodes = spaces.Box(0, LARGEST, (len(NodeFeatures._fields) + _STATE,), np.float32)
    return spaces.Graph(nodes, spaces.Box(0, LARGEST, (1,), np.float32))


class _StoringAll(Rule):
    def stores(self, cut: object) -> bool:
        return True


class WholeGraph:
    """Each array is a node, before any fusion. An edge leads to a reader, with its bytes."""

    def __init__(self, survey: Survey) -> None:
        graph, self._decisions = inlined(survey.graph, _StoringAll()), survey.decisions
        buffers = sorted(graph.buffers | survey.graph.buffers, key=lambda buffer: buffer.id)
        self._numbers = {buffer.id: number for number, buffer in enumerate(buffers)}
        features = [
            node_features(node, graph) if node else input_features(buffer, graph)
            for buffer, node in zip(buffers, map(graph.producers.get, buffers), strict=True)
        ]
        self._nodes = np.pad(np.log2(1 + np.array(features, np.float32)), [(0, 0), (0, _STATE)])
        self._nodes[:, -_STATE] = [buffer in survey.by_rule.buffers for buffer in buffers]
        links = [(x, made) for node in graph.steps for x in node.inputs for made in node.outputs]
        self._links = np.array([[self._numbers[x.id] for x in link] for link in links], np.int32)
        self._edges = np.log2(1 + np.array([[given.nbytes] for given, _ in links], np.float32))

    def after(self, actions: Sequence[int]) -> spaces.GraphInstance:
        nodes = self._nodes.copy()
        for number, decision in enumerate(self._decisions):
            rows = [self._numbers[array] for array in decision.places if array in self._numbers]
            state = 3 + actions[number] if number < len(actions) else 1 + (number > len(actions))
            nodes[rows, state - _STATE] = 1
        return spaces.GraphInstance(nodes, self._edges.copy(), self._links.copy())
