"""The tasks: a kind of graph and a number, as in `softmax-17`, and their fixed splits."""

import random

from ...compiler import Rule, Target
from ...compiler.executable.assembly import Usage
from ...compiler.graph.buffers import View
from ...compiler.graph.graph import Graph
from ...compiler.graph.nodes import Attention, Matmul
from ...compiler.pipeline import Compiler, Plan
from ...compiler.scheduling.sweeps import sweeps
from ..tasks.types import TaskError
from .kinds import KINDS
from .layers import Layers

# How many graphs of each kind the training split has.
_TRAINED = {
    "activation": 140, "channel-affine": 70, "transpose": 100, "move": 70, "embedding": 40,
    "pool": 130, "depthwise": 70, "row-sum": 120, "column-sum": 120, "image-mean": 90,
    "loss": 50, "softmax": 150, "column-softmax": 70, "log-sum-exp": 70, "layer-norm": 130,
    "rms-norm": 110, "rescale": 90, "argmax": 70, "matrix-vector": 110, "cumsum": 110,
    "packed-matrix-vector": 40, "linear": 290, "batched-product": 110, "long-product": 80,
    "convolution": 430, "grouped-convolution": 60, "transposed-convolution": 210,
    "attention": 110, "attention-gradients": 40, "batch-norm": 70, "norm-gradients": 40,
    "two-readers": 50, "mlp": 40, "norm-linear": 60, "linear-reduce": 80,
    "two-convolutions": 130, "convolution-pool": 90, "convolution-reduce": 110, "linear-norm": 80,
}  # fmt: skip
HELD_OUT = tuple(x for x in KINDS if x not in _TRAINED)
_TESTED = dict.fromkeys(KINDS, 1) | dict.fromkeys(HELD_OUT, 2)
_TESTED |= dict.fromkeys(("linear", "convolution", "softmax", "norm-gradients", "two-readers"), 2)
_TESTED |= dict.fromkeys(("mlp", "linear-reduce", "two-convolutions", "batch-norm"), 2)
_TESTED |= {"norm-linear": 2, "loss": 2, "convolution-reduce": 2}
del _TESTED["linear-norm"]  # Scores on the test split must stay comparable with published ones.
_LARGEST_BYTES, _MOST_BYTES, _LEAST_BYTES = 1 << 28, 3 << 28, 1 << 17
_MOST_MULTIPLICATIONS = {"tf32": 7e10, "split": 3e10}


def _names(counts: dict[str, int], first: int) -> tuple[str, ...]:
    """Each stretch of them has the kinds in the same shares."""
    shares = (
        (n / count, f"{kind}-{first + n}") for kind, count in counts.items() for n in range(count)
    )
    return tuple(name for _, name in sorted(shares))


SPLITS = {
    "train": _names(_TRAINED, 0),
    "validation": _names({kind: -(-count // 40) for kind, count in _TRAINED.items()}, 1000),
    "test": _names(_TESTED, 2000),
}


def kind_of(task: str) -> str:
    kind, _, number = str(task).rpartition("-")
    if kind not in KINDS or not (number.isascii() and number.isdigit() and len(number) < 10):
        raise TaskError(f"unknown task {task!r}: use KIND-NUMBER, with one of {', '.join(KINDS)}")
    return kind


def _fits(graph: Graph, target: Target) -> bool:
    if not all(all(buffer.shape) for buffer in graph.buffers):
        return False
    for node in graph.steps:
        if isinstance(node, Matmul | Attention):
            most = _MOST_MULTIPLICATIONS.get(node.problem.precision, 1.4e11)
            least, most = (1 << 22, most) if target.is_gpu else (0, 1 << 22)
            if not least <= node.problem.multiplications <= most:
                return False
        if isinstance(node, Attention) and not sweeps(node.problem, target):
            return False
    stored = (x for x in graph.buffers if not isinstance(graph.producers.get(x), Matmul))
    largest = max(buffer.nbytes for buffer in stored)
    if not target.is_gpu:
        return largest <= 1 << 17
    given = sum(buffer.nbytes for buffer in graph.buffers if buffer.position is not None)
    return _LEAST_BYTES <= largest <= _LARGEST_BYTES and given <= _MOST_BYTES


def graph_of(task: str, target: Target) -> Graph:
    """Sizes are drawn until they fit the limits. The CPU device gets a small graph of its kind."""
    kind, rng = KINDS[kind_of(task)], random.Random(task)
    while True:
        layers = Layers(rng, not target.is_gpu)
        results = kind(layers)
        graph = layers.graph.finish([results] if isinstance(results, View) else results)
        if _fits(graph, target):
            return graph


def compiler_for(target: Target) -> Compiler:
    """A task's graph names no real device."""
    return Compiler({"cpu": target}, Usage(is_timed=True))


def planned(task: str, agent: Rule, target: Target) -> Plan:
    return compiler_for(target).plan(graph_of(task, target), agent)
