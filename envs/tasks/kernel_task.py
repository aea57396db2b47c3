"""A function of arrays with named dimensions."""

import itertools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ...grammar.kernels import Affine, Shapes
from ...runtime.comparison import Comparison, Tolerance, count_terms
from ...runtime.hard_data import ANY, Range, hard_cases, within
from .base import BaseTask, coarse, digest
from .prompt import kernel_prompt, reference_in_words
from .types import TaskError

MAX_ARRAYS, MAX_RANK, MAX_ELEMENTS = 8, 4, 1 << 28
_NAME = re.compile(r"(?![RI]\d+$)[A-Za-z][A-Za-z0-9_]{0,39}")

Sizes = Mapping[str, int]


@dataclass(frozen=True, eq=False)
class KernelTask(BaseTask):
    """A function of whole arrays, for which a kernel is to be written.

    The reference takes the inputs in order, as float64, and returns the output or a tuple.
    An array's axes are separated by spaces. Each is a dimension, a number, or a sum such as `n+2`,
    and "" is a scalar. The kernel works in float32. A result may be off by `atol` plus `rtol` of
    itself, or where its terms cancel, of those. It must be right at other sizes too, but for the
    `fixed` dimensions.
    """

    KIND = "a whole kernel"
    LIMITS: ClassVar = MAX_ARRAYS, MAX_RANK, MAX_ELEMENTS

    reference: Callable[..., Any]
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    sizes: Sizes
    fixed: Sequence[str] = ()
    rtol: float = 2e-5
    atol: float = 0.0
    name: str = "task"
    summary: str = ""
    examples: Sequence[Sequence[np.ndarray]] = ()  # of inputs at `sizes`, which checks use too
    ranges: Mapping[str, Range] = field(default_factory=dict)  # of the inputs that have one
    nan: bool = False  # Inputs may be NaN or infinite.
    overflow: bool = False  # Results count even where a step of the reference overflows float32.

    def __post_init__(self) -> None:
        if not all(isinstance(x, Mapping) for x in (self.inputs, self.outputs, self.sizes)):
            raise TaskError("inputs, outputs and sizes are dictionaries, as in {'A': 'm k'}")
        names, (most_arrays, _, most_elements) = [*self.inputs, *self.outputs], self.LIMITS
        are_distinct = len(set(names)) == len(names)
        if not (self.inputs and self.outputs and are_distinct and len(names) <= most_arrays):
            raise TaskError(
                f"a task has inputs and outputs of different names, {most_arrays} at most"
            )
        for name in (*names, *self.sizes):
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise TaskError(
                    f"{name!r} is not a name of letters and digits, other than R0 or I0"
                )
        for name, size in self.sizes.items():
            if not (isinstance(size, numbers.Integral) and size > 0):
                raise TaskError(f"the size of {name} must be a positive whole number, not {size!r}")
        limits = self.atol, self.rtol
        are_valid = all(isinstance(x, numbers.Real) and 0 <= float(x) < math.inf for x in limits)
        if not are_valid or self.rtol >= 0.5:
            raise TaskError("atol must be 0 or more, and rtol from 0 to below 0.5")
        self._check_ranges()
        if set(self.fixed) - set(self.sizes):
            raise TaskError(f"fixed must list dimensions, and not {self.fixed!r}")
        if self.elements(self.sizes) > most_elements:
            raise TaskError(f"the arrays have more than the limit of {most_elements:,} elements")

    def _check_ranges(self) -> None:
        if not isinstance(self.ranges, Mapping) or set(self.ranges) - set(self.inputs):
            raise TaskError(f"ranges must name inputs, as in {{'x': (0, 1)}}, not {self.ranges!r}")
        for name, ends in self.ranges.items():
            try:
                low, high = map(float, ends)
            except (TypeError, ValueError):
                low = high = math.nan
            if not (low <= high and all(math.isinf(x) or abs(x) < 3.4e38 for x in (low, high))):
                raise TaskError(f"the range of {name} must be two floats in order, not {ends!r}")

    @property
    def limits(self) -> list[Range]:
        """Each input's range."""
        return [(float(a), float(b)) for a, b in (self.ranges.get(x, ANY) for x in self.inputs)]

    @cached_property
    def shapes(self) -> Shapes:
        inputs = {name: self._axes(name, text) for name, text in self.inputs.items()}
        outputs = {name: self._axes(name, text) for name, text in self.outputs.items()}
        return Shapes(inputs, outputs)

    def _axes(self, name: str, text: Any) -> tuple[Affine, ...]:
        words = None
        if isinstance(text, str):
            words = re.sub(r"\s*\+\s*", "+", text).replace(",", " ").split()
        if words is None or len(words) > self.LIMITS[1]:
            raise TaskError(
                f"{name} must have up to {self.LIMITS[1]} axes, as in 'm k', not {text!r}"
            )
        axes = []
        for word in words:
            parts = word.split("+")
            if unknown := [
                x for x in parts if x not in self.sizes and not re.fullmatch(r"[1-9]\d{0,8}", x)
            ]:
                raise TaskError(f"{name} has the dimension {unknown[0]!r}, which sizes lacks")
            terms = [(x, 1) for x in parts if x in self.sizes]
            axes.append(Affine.of(terms, sum(int(x) for x in parts if x not in self.sizes)))
        return tuple(axes)

    def shape(self, name: str, sizes: Sizes) -> tuple[int, ...]:
        return tuple(int(axis.given(sizes).constant) for axis in self.shapes.arrays[name])

    def dtype(self, name: str) -> np.dtype:
        return np.dtype(np.float32)

    def nbytes(self, names: Iterable[str], sizes: Sizes) -> int:
        return sum(math.prod(self.shape(x, sizes)) * self.dtype(x).itemsize for x in names)

    def elements(self, sizes: Sizes) -> int:
        return sum(math.prod(self.shape(name, sizes)) for name in self.shapes.arrays)

    def products(self, sizes: Sizes) -> int:
        """The multiply-adds of its largest contraction: of two inputs, over a dimension of both."""
        dimensions = {
            name: {x for axis in axes for x, _ in axis.terms}
            for name, axes in self.shapes.arrays.items()
        }
        kept = set[str]().union(*(dimensions[name] for name in self.outputs))
        pairs = itertools.combinations((dimensions[name] for name in self.inputs), 2)
        return max(
            (math.prod(sizes[x] for x in a | b) for a, b in pairs if a & b - kept), default=0
        )

    @property
    def free_sizes(self) -> list[str]:
        """Those that a check may choose."""
        return [name for name in self.sizes if name not in self.fixed]

    def completed(self, sizes: Sizes) -> Sizes | None:
        """With the sizes that follow from the free ones. None if those do not go together."""
        return sizes

    def reference_at(self, sizes: Sizes) -> Callable[..., Any]:
        return self.reference

    def describe(self) -> str:
        """A prompt for a language model: the problem, its arrays, and how to write an answer."""
        return kernel_prompt(self, self._definition())

    def _definition(self) -> list[str]:
        return reference_in_words(self)

    def identity(self) -> dict[str, Any]:
        return self._described("values", coarse)

    def first_identity(self) -> dict[str, Any]:
        return self._described("answers", np.ndarray.tobytes)

    def _described(self, key: str, encode: Callable[[np.ndarray], bytes]) -> dict[str, Any]:
        sizes = self.other_sizes(3, 4, 5)
        shapes = enumerate(self.shape(name, sizes) for name in self.inputs)
        inputs = [np.sin(np.arange(math.prod(x)) + index).reshape(x) for index, x in shapes]
        arrays = [x.astype(np.float32) for x in self.expected(inputs, sizes)]
        examples = (x.tobytes() for case in self.examples for x in case)
        return {
            "name": self.name,
            "sizes": {name: int(size) for name, size in self.sizes.items()},
            "tolerance": [float(self.atol), float(self.rtol)],
            key: digest(*map(encode, arrays), *examples),
        } | {name: str(x) for name in ("ranges", "nan", "overflow") if (x := getattr(self, name))}

    def draw(self, rng: np.random.Generator, sizes: Sizes, spread: float = 1) -> list[np.ndarray]:
        """Normal numbers, folded into the ranges."""
        return [
            within(rng.standard_normal(self.shape(name, sizes), np.float32) * np.float32(spread), x)
            for name, x in zip(self.inputs, self.limits, strict=True)
        ]

    def hard_cases(self, rng: np.random.Generator, sizes: Sizes) -> Iterator[list[np.ndarray]]:
        shapes = [self.shape(name, sizes) for name in self.inputs]
        return hard_cases(rng, shapes, self.limits, nan=self.nan, overflow=self.overflow)

    def expected(self, inputs: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        return self.comparison(inputs, sizes, Tolerance(0), np.random.default_rng(0)).expected

    def tolerance_at(self, sizes: Sizes) -> Tolerance:
        terms = count_terms(self.reference_at(sizes), self.draw(np.random.default_rng(0), sizes))
        return Tolerance(self.rtol, self.atol, terms, overflow=self.overflow)

    def atol_for(self, expected: Sequence[np.ndarray]) -> float:
        """The absolute tolerance, given the results on normal data."""
        return self.atol

    def comparison(
        self,
        inputs: Sequence[np.ndarray],
        sizes: Sizes,
        tolerance: Tolerance,
        rng: np.random.Generator,
    ) -> Comparison:
        try:
            found = Comparison(self.reference_at(sizes), inputs, tolerance, rng)
        except Exception as error:
            raise TaskError(f"the reference failed at {dict(sizes)}: {error!r}") from error
        wanted = [self.shape(name, sizes) for name in self.outputs]
        if (shapes := [x.shape for x in found.expected]) != wanted:
            raise TaskError(
                f"at {dict(sizes)} the reference gives the shapes {shapes}, "
                f"and the outputs have {wanted}; `fixed` lists dimensions that cannot change"
            )
        return found

    def tolerance(self, expected: np.ndarray) -> float:
        """One figure for a whole output, which is enough to screen drafts."""
        return float(self.atol + self.rtol * np.abs(expected[np.isfinite(expected)]).max(initial=0))

    def other_sizes(self, *values: int) -> dict[str, int]:
        """These values in turn, for the dimensions that are free."""
        free = self.free_sizes
        return {**self.sizes, **{name: values[n % len(values)] for n, name in enumerate(free)}}
