"""Describes a wrong element of a result, with the input elements that it depends on."""

import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ...runtime.comparison import Reference, results_of

_SHOWN, _SECONDS = 3, 0.5  # elements of each input, and the time to look for them


def element(name: str, shape: Sequence[int], index: int) -> str:
    return f"{name}{list(map(int, np.unravel_index(index, shape)))}"


def with_inputs(
    reference: Reference, inputs: dict[str, np.ndarray], output: int, index: int
) -> str:
    """Bisects each input, for the elements whose change moves that of the output."""
    deadline = time.monotonic() + _SECONDS

    def result(name: str, part: slice, value: float) -> float:
        changed = {key: x.astype(np.float64) for key, x in inputs.items()}
        changed[name].reshape(-1)[part] = value
        with np.errstate(all="ignore"), suppress(Exception):  # It may refuse such inputs.
            return results_of(reference, list(changed.values()))[output].flat[index]
        return np.nan

    def sources(name: str, start: int, stop: int, wanted: int, before: float) -> list[int]:
        if not wanted or time.monotonic() > deadline:
            return []
        probes = (np.nan, 1e4) if inputs[name].dtype.kind == "f" else (0, 1)
        moved = (result(name, slice(start, stop), x) for x in probes)
        if all(np.array_equal(x, before, equal_nan=True) for x in moved):
            return []
        if stop - start == 1:
            return [start]
        first = sources(name, start, middle := (start + stop) // 2, wanted, before)
        return first + sources(name, middle, stop, wanted - len(first), before)

    parts = []
    for name, values in inputs.items():
        found = sources(name, 0, values.size, _SHOWN + 1, result(name, slice(0), 0))
        shown = [f"{element(name, values.shape, x)} = {values.flat[x]:.7g}" for x in found[:_SHOWN]]
        if not found or found[_SHOWN:]:
            shown.append(
                f"{'more of ' if found else ''}{name} from {values.min():.3g} to {values.max():.3g}"
            )
        parts += shown
    return f"with {', '.join(parts)}"
