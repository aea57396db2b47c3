"""A KernelBench problem as a `KernelTask`, whose weights are further inputs."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...runtime.comparison import LARGEST, Comparison, Tolerance
from ...runtime.hard_data import hard_cases
from ..tasks.kernel_task import KernelTask, Sizes

if TYPE_CHECKING:
    from .model import Model

# The problems' own inputs are near 1. This is enough to overflow an exponential.
_HARD_RANGE = (-200.0, 200.0)


@dataclass(frozen=True, eq=False)
class Problem(KernelTask):
    """A PyTorch model in KernelBench's format. `load_problem` makes one.

    A result may be off by `rtol` of itself, and by `rtol` of a typical result.
    """

    LIMITS = 200, 8, 1 << 36

    model: "Model" = field(kw_only=True, repr=False)
    smaller: Sequence[Sizes] = field(kw_only=True)  # to check at: odd first, the largest last
    dtypes: Mapping[str, str] = field(kw_only=True)
    is_positive: bool = field(default=False, kw_only=True)  # as where it takes a logarithm

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(self.dtypes[name])

    def products(self, sizes: Sizes) -> int:
        return self.model.layout(sizes).products

    @property
    def free_sizes(self) -> list[str]:
        return [name for name in self.sizes if name in self.model.sizes]

    def completed(self, sizes: Sizes) -> Sizes | None:
        try:
            layout = self.model.layout(sizes)
        except Exception:
            return None
        whole = {name: sizes[name] for name in self.free_sizes}
        arrays = zip((*layout.inputs, *layout.outputs), self.shapes.arrays.values(), strict=True)
        for array, axes in arrays:
            for axis, length in zip(map(str, axes), array.shape, strict=True):
                known = int(axis) if axis.isdigit() else whole.setdefault(axis, length)
                if known != length or not length:
                    return None
        return whole

    def reference_at(self, sizes: Sizes) -> Callable[..., Any]:
        return functools.partial(self.model.on_arrays, sizes)

    def draw(self, rng: np.random.Generator, sizes: Sizes, spread: float = 1) -> list[np.ndarray]:
        shapes = self.model.layout(sizes).draws
        return self._case(rng, sizes, [rng.standard_normal(x, np.float32) * spread for x in shapes])

    def hard_cases(self, rng: np.random.Generator, sizes: Sizes) -> Iterator[list[np.ndarray]]:
        shapes = self.model.layout(sizes).draws
        for values in hard_cases(rng, shapes, [_HARD_RANGE] * len(shapes)):
            yield self._case(rng, sizes, values)

    def _case(self, rng: np.random.Generator, sizes: Sizes, values: list[Any]) -> list[np.ndarray]:
        given = [abs(x) if self.is_positive else x for x in values]
        return self.model.arrays_from(sizes, given, int(rng.integers(2**62)))

    def tolerance_at(self, sizes: Sizes) -> Tolerance:
        expected = self.expected(self.draw(np.random.default_rng(0), sizes), sizes)
        tolerance = super().tolerance_at(sizes)
        return replace(tolerance, terms=max(2, tolerance.terms), atol=self.atol_for(expected))

    def comparison(
        self,
        inputs: Sequence[np.ndarray],
        sizes: Sizes,
        tolerance: Tolerance,
        rng: np.random.Generator,
    ) -> Comparison:
        """A result that follows from one beyond float32's range may be anything, as in cumprod."""
        comparison = super().comparison(inputs, sizes, tolerance, rng)
        if any((abs(x[np.isfinite(x)]) > LARGEST).any() for x in comparison.expected):
            spoilt = self.model.after_overflow(sizes, *inputs)
            pairs = zip(spoilt, comparison.allowances, strict=True)
            comparison.allowances = [np.where(x, np.inf, allowance) for x, allowance in pairs]
        return comparison

    def atol_for(self, expected: Sequence[np.ndarray]) -> float:
        typical = min(
            (float(abs(x[np.isfinite(x)]).mean()) for x in expected if np.isfinite(x).any()),
            default=math.nan,
        )
        return self.atol + self.rtol * typical

    def _definition(self) -> list[str]:
        return [
            "It is this model's forward pass, in training mode but without dropout. Its "
            "parameters are inputs too, with random values.",
            *("", "```python", self.model.text.strip(), "```"),
        ]
