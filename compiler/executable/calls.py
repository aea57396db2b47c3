"""Orders the calls to the host, so that the kernels between them run in long rows."""

import dataclasses
from collections.abc import Sequence
from typing import TypeGuard, TypeVar

from ..graph.nodes import Call

Step = TypeVar("Step")


def _is_seed(step: object) -> TypeGuard[Call]:
    return isinstance(step, Call) and step.function == "seed"


def with_calls_gathered(steps: Sequence[Step]) -> list[Step | Call]:
    """A call without arrays, such as one for a seed, moves up to the call before it.

    Seeds that then follow each other are drawn in one call.
    """
    gathered, waiting = [], []
    for step in steps:
        if (
            _is_seed(step)
            and gathered
            and _is_seed(last := gathered[-1])
            and last.device == step.device
        ):
            results = last.results + step.results
            gathered[-1] = dataclasses.replace(
                last,
                keywords=(("count", len(results)),),
                results=results,
                result_types=last.result_types + step.result_types,
            )
        elif isinstance(step, Call) and not step.inputs:
            gathered.append(step)
        elif isinstance(step, Call):
            gathered += [*waiting, step]
            waiting.clear()
        else:
            waiting.append(step)
    return gathered + waiting
