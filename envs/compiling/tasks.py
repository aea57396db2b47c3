"""The tasks: a kind of graph and a number, as in `softmax-17`, and their fixed splits."""

import random
from typing import NamedTuple

from ...compiler import Rule, Target
from ...compiler.codegen.attention import sweeps
from ...compiler.codegen.kernels import Launch
from ...compiler.graph.nodes import ATTENTION, PRODUCT, Graph, Node, View
from ...compiler.pipeline import plan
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
    "two-convolutions": 130, "convolution-pool": 90, "convolution-reduce": 110,
}  # fmt: skip
HELD_OUT = tuple(x for x in KINDS if x not in _TRAINED)
_TESTED = dict.fromkeys(KINDS, 1) | dict.fromkeys(HELD_OUT, 2)
_TESTED |= dict.fromkeys(("linear", "convolution", "softmax", "norm-gradients", "two-readers"), 2)
_TESTED |= dict.fromkeys(("mlp", "linear-reduce", "two-convolutions", "batch-norm"), 2)
_TESTED |= {"norm-linear": 2, "loss": 2, "convolution-reduce": 2}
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
    small = not target.is_gpu
    sizes = [x.storage_size * x.type.size for x in graph.nodes if x.kind != PRODUCT]
    if min(min(x.shape, default=1) for x in graph.nodes) < 1:
        return False
    for problem in (x.detail for x in graph.nodes if x.kind in (PRODUCT, ATTENTION)):
        most = 1 << 22 if small else _MOST_MULTIPLICATIONS.get(problem.precision, 1.4e11)
        if not (0 if small else 1 << 22) <= problem.multiplications <= most:
            return False
    if not all(sweeps(x.detail, target) for x in graph.nodes if x.kind == ATTENTION):
        return False
    given = sum(x.storage_size * x.type.size for x in graph.nodes if x.kind == "input")
    return (
        max(sizes) <= 1 << 17
        if small
        else _LEAST_BYTES <= max(sizes) <= _LARGEST_BYTES and given <= _MOST_BYTES
    )


def graph_of(task: str, target: Target) -> tuple[Graph, list[Node]]:
    """Also returns its results. Sizes are drawn until they fit the limits."""
    kind, rng = KINDS[kind_of(task)], random.Random(task)
    while True:
        layers = Layers(rng, not target.is_gpu)
        results = kind(layers)
        if _fits(layers.graph, target):
            return layers.graph, [
                x.node for x in ([results] if isinstance(results, View) else results)
            ]


class Planned(NamedTuple):
    launches: list[Launch]
    results: list[Node]


def planned(task: str, agent: Rule, target: Target) -> Planned:
    """The CPU device gets a small graph of the same kind."""
    graph, results = graph_of(task, target)
    steps = plan(graph, results, agent, {graph.device: target})
    return Planned([x for x in steps if isinstance(x, Launch)], results)
