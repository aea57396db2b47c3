"""Reads a call's sizes, and says which bucket they belong to."""

import functools
import hashlib
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from ....compiler.executable.formulas import Reading, Symbols, evaluator
from ....ptx_kernels.launching import round_up
from .arguments import Range
from .symbolic import (
    CannotPadError,
    Size,
    Step,
    SymbolicGraph,
    Value,
    formula_of,
    is_alias,
    is_symbolic,
    leaves_of,
    sizes_in,
    symbols_in,
)

# What an H100 gets through in a second: bytes that an operator reads or writes, and
# multiplications of one-byte numbers. Those of twice the bytes take four times as long.
_BYTES, _MULTIPLICATIONS = 3e12, 8e14
_CALL_SECONDS, _STEP_SECONDS = 40e-6, 1.2e-6  # of the host's
_MOST_PADDED_SECONDS = 4e-6  # for each step. A graph of few steps is quick to compile again.
_MOST_GROWTH, _SLACK = 16, 1.15
Ranges = tuple[Range, ...]


def bucket_of(size: int) -> tuple[int, int]:
    """The buckets end at 4, 6, 8, 12, 16, 24 and so on."""
    if size <= 4:
        return (2, 4) if size > 1 else (size, size)
    power = 1 << (size - 1).bit_length()
    middle = power * 3 // 4
    return (power // 2 + 1, middle) if size <= middle else (middle + 1, power)


def _readings(inputs: Sequence[Any]) -> dict[sympy.Symbol, Reading]:
    """A symbol that an input shows as it is, is read there."""
    shown = [(x, Reading(n)) for n, x in enumerate(inputs)]
    for n, x in enumerate(inputs):
        for dim, size in enumerate(x.shape if isinstance(x, Value) else ()):
            shown += [(size, Reading(n, dim))]
    for n, x in enumerate(inputs):
        for dim, stride in enumerate(x.strides if isinstance(x, Value) else ()):
            shown += [(stride, Reading(n, dim, is_stride=True))]
    shown = [(size, reading) for size, reading in shown if is_symbolic(size)]
    readings: dict[sympy.Symbol, Reading] = {}
    for size, reading in sorted(shown, key=lambda pair: not pair[0].is_Symbol):
        if size.is_integer:
            shift, term = size.as_coeff_Add()
            scale, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol:
                readings.setdefault(symbol, reading._replace(shift=int(shift), scale=int(scale)))
    if missing := symbols_in(size for size, _ in shown) - readings.keys():
        raise CannotPadError(f"no input shows the size {missing.pop()}")
    return readings


def _multiplications(step: Step) -> Size:
    name = step.op.overloadpacket.__name__
    tensors = [x for x in leaves_of(step.args) if isinstance(x, Value)]
    if name in ("mm", "bmm", "exact_bmm", "addmm", "baddbmm"):
        return math.prod(step.result.shape) * tensors[-1].shape[-2]
    if name == "convolution":
        return math.prod(step.result.shape) * math.prod(tensors[1].shape[1:])
    if name == "convolution_backward":
        return 2 * math.prod(tensors[0].shape) * math.prod(tensors[2].shape[1:])
    if "attention" in name and step.op.namespace == "ptxgym":
        return 4 * math.prod(tensors[0].shape) * tensors[2].shape[2]
    return 0


def _tops(ranges: Sequence[Range], sizes: Symbols) -> Symbols:
    return tuple(ends[1] if ends else size for ends, size in zip(ranges, sizes, strict=True))


class Buckets:
    """Of one graph. Raises `CannotPadError` if its sizes cannot be read from its inputs."""

    def __init__(self, graph: SymbolicGraph) -> None:
        self.graph = graph
        readings = _readings(graph.inputs)
        self.symbols, self.readings = tuple(readings), list(readings.values())
        self.varying = [n for n, x in enumerate(graph.inputs) if isinstance(x, Value) and x.varies]
        values = [*graph.inputs, *leaves_of([step.results for step in graph.steps])]
        tensors = [x for x in values if isinstance(x, Value)]
        self._in_shapes = symbols_in({size for x in tensors for size in x.shape})
        self._in_strides = symbols_in({stride for x in tensors for stride in x.strides})
        self._limits = [graph.limits.get(symbol, sys.maxsize) for symbol in self.symbols]
        self.pinned: set[int] = set()
        self._grown: dict[Ranges, float] = {}  # with their seconds
        announced = tuple((graph.inputs[n].shape, graph.inputs[n].strides) for n in self.varying)
        self._announced = evaluator(formula_of(announced, self.symbols))
        self._shown = [n for n, x in enumerate(graph.inputs) if is_symbolic(x)]
        self._numbers = evaluator(
            formula_of(tuple(graph.inputs[n] for n in self._shown), self.symbols)
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the sizes, which the graph's code does not show."""
        graph = self.graph
        values = leaves_of([graph.inputs, *(step.results for step in graph.steps)])
        layouts = [(x.shape, x.strides, x.offset) if isinstance(x, Value) else x for x in values]
        numbers = [*sizes_in([step.args for step in graph.steps]), *sizes_in(graph.outputs)]
        names = {size: str(size) for size in {*filter(is_symbolic, leaves_of([layouts, numbers]))}}
        flat = [names[x] if is_symbolic(x) else x for x in leaves_of([layouts, numbers])]
        return hashlib.sha256(repr((self.symbols, flat)).encode()).hexdigest()

    def read(self, inputs: Sequence[Any]) -> Symbols:
        return tuple([reading.of(inputs) for reading in self.readings])

    def are_as_announced(self, inputs: Sequence[Any], sizes: Symbols) -> bool:
        """Dynamo guards that for a forward pass, and nothing does for a backward pass."""
        for n, (shape, strides) in zip(self.varying, self._announced(sizes), strict=True):
            steps = zip(shape, strides, inputs[n].stride(), strict=False)
            if inputs[n].shape != shape or any(size > 1 and a != b for size, a, b in steps):
                return False
        return self._numbers(sizes) == tuple(inputs[n] for n in self._shown)

    def _range(self, number: int, size: int) -> Range:
        symbol = self.symbols[number]
        if number in self.pinned:
            return size, size
        if symbol in self._in_shapes or symbol in self._in_strides and size < 2:
            low, high = bucket_of(size)
            return low, max(min(high, self._limits[number]), size)
        if symbol in self._in_strides:  # Its limit only decides how wide addresses must be.
            return 2, 1 << round_up(size.bit_length(), 6)
        return None

    def ranges(self, sizes: Symbols, may_grow: bool) -> Ranges:
        """If it `may_grow`, a bucket is as large as it can be at little cost.

        The card's time is free while the host is slower, and a size may matter little to it.
        """
        ranges = tuple(itertools.starmap(self._range, enumerate(sizes)))
        if not may_grow:
            return ranges
        steps = len(self.graph.steps)
        free = min(_CALL_SECONDS + _STEP_SECONDS * steps, _MOST_PADDED_SECONDS * steps)
        budget = max(free, _SLACK * self._estimate(_tops(ranges, sizes)))
        for grown, seconds in self._grown.items():
            pairs = zip(grown, sizes, strict=True)
            if seconds <= budget and all(not x or x[0] <= size <= x[1] for x, size in pairs):
                return grown
        grown = self._larger(ranges, sizes, budget)
        self._grown[grown] = self._estimate(_tops(grown, sizes))
        return grown

    def pin(self, symbols: Sequence[int]) -> None:
        self.pinned.update(symbols)
        self._grown.clear()

    @functools.cached_property
    def _estimate(self) -> Callable[[Symbols], float]:
        """About the card's time for the steps whose sizes vary."""
        work = defaultdict[Size, float](float)
        for step in (step for step in self.graph.steps if step.sizes and not is_alias(step.op)):
            for x in (x for x in leaves_of((step.args, step.results)) if isinstance(x, Value)):
                work[math.prod(x.shape)] += x.varies * x.dtype.itemsize / _BYTES
            if count := _multiplications(step):
                work[count] += step.result.dtype.itemsize**2 / _MULTIPLICATIONS
        terms = (("mul", formula_of(size, self.symbols), each) for size, each in work.items())
        return evaluator(("add", *terms))

    def _larger(self, ranges: Ranges, sizes: Symbols, budget: float) -> Ranges:
        """The cheapest size grows first. Sizes that are equal, as in a cache's layers, stay so."""
        groups = defaultdict[int, list[int]](list)
        for number, ends in enumerate(ranges):
            if ends and ends[0] < ends[1] and self.symbols[number] in self._in_shapes:
                groups[sizes[number]].append(number)
        first = tops = _tops(ranges, sizes)

        def next_tops(group: list[int]) -> Symbols:
            larger = list(tops)
            for n in group:
                larger[n] = min(bucket_of(tops[n] + 1)[1], _MOST_GROWTH * first[n], self._limits[n])
            return tuple(map(max, larger, tops))

        while tried := set(map(next_tops, groups.values())) - {tops}:
            cheapest = min(sorted(tried), key=self._estimate)
            if self._estimate(cheapest) > budget:
                break
            tops = cheapest
        free = set(itertools.chain(*groups.values()))
        return tuple((2, tops[n]) if n in free else ends for n, ends in enumerate(ranges))
