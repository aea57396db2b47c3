"""Tells at once when no kernel that the writer can write will compute a task."""

import numpy as np

from ..tasks.kernel_task import KernelTask
from ..tasks.types import TaskError

_LOOSE = 1e-3  # With more than this to spend, a polynomial may pass for another function.
_CASES, _NUDGE = 8, 2.0**-30
_HAS = "it has only +, -, *, max, min and abs, with the constants 0, 1, -1, 0.5 and 2"


def obstacle(task: KernelTask) -> str | None:
    """Such a kernel is continuous, and maps small whole numbers to short binary fractions."""
    if task.atol or task.rtol > _LOOSE:
        return None
    rng, sizes = np.random.default_rng(0), task.other_sizes(5, 7, 6, 3)
    for _ in range(_CASES):
        inputs = [np.round(x * 2).astype(float) for x in task.draw(rng, sizes)]
        nudged = [x + _NUDGE * rng.choice([-1, 1], x.shape) for x in inputs]
        ranges = list(zip(task.limits * 2, inputs + nudged, strict=True))
        inside = [bool(((low <= x) & (x <= high)).all()) for (low, high), x in ranges]
        if not all(inside[: len(inputs)]):
            continue
        try:
            results = task.expected(inputs, sizes)
            moved = task.expected(nudged, sizes) if all(inside) else results
        except TaskError:
            continue
        for x, y in zip(results, moved, strict=True):
            if (
                not np.isfinite(x).all()
                or (abs(x - np.round(x * 2**24) / 2**24) > 1e-12 * (1 + abs(x))).any()
            ):
                return (
                    "it needs an operation or a constant that the writer lacks, such as "
                    f"division, a root, exp or log: {_HAS}"
                )
            if (abs(x - y) > 1e-3 * (1 + abs(x).max())).any():
                return f"it needs a comparison or rounding, which the writer lacks: {_HAS}"
    return None
