"""The kinds of node. Each is immutable: a pass makes new ones."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, dataclass_transform

from .buffers import Buffer, Shape, View, placed_at
from .expressions import TRUE, Expr, masked, within
from .indices import Index, Indices, Variable, delinearize
from .problems import AttentionProblem, Contraction
from .terms import changed, terms_in, walk


@dataclass_transform(eq_default=False, kw_only_default=True)
class _Record:
    """Each subclass is a frozen dataclass, whose instances are equal only to themselves."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, kw_only=True, repr=False)(cls)


class Origin(NamedTuple):
    """One of the caller's operations."""

    name: str
    step: int = 0  # its number among them
    is_padded: bool = False  # whether it has sizes that vary, and so differs between buckets


class Node(_Record):
    origins: tuple[Origin, ...] = ()  # of which it does a part
    serves: object = None  # If it exists only because of a tiling, what the agent was shown then.

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        raise NotImplementedError

    @property
    def stored_inputs(self) -> tuple[Buffer, ...]:
        """Those that must be in memory, and cannot be computed where they are read."""
        return ()

    @property
    def device(self) -> str:
        return self.outputs[0].device

    @property
    def is_padded(self) -> bool:
        return any(origin.is_padded for origin in self.origins)

    @functools.cached_property
    def terms(self) -> list[Any]:
        return walk(*terms_in(getattr(self, field.name) for field in dataclasses.fields(self)))

    @functools.cached_property
    def reads(self) -> list[Expr]:
        return [term for term in self.terms if term.op in ("read", "load")]

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys([*map(buffer_of, self.reads), *self.stored_inputs]))

    def rewritten(self, change: Callable[[Any], Any], **fields: Any) -> Self:
        """With `change` applied to its expressions, and with other values of some fields."""
        old = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        new = {name: changed(value, change) for name, value in old.items()} | fields
        return self if new == old else dataclasses.replace(self, **new)

    def describe(self) -> str:
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        outputs = ", ".join(f"{buffer:full}" for buffer in self.outputs)
        origins = ", ".join(dict.fromkeys(origin.name for origin in self.origins))
        return f"{outputs} = {self.describe()}" + (f"  # {origins}" if origins else "")


def buffer_of(read: Expr) -> Buffer:
    source = read.arguments[0]
    return source.buffer if read.op == "read" else source


class _OneOutput(Node):
    output: Buffer

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.output,)


class Empty(_OneOutput):
    """Memory for a scatter that writes every element."""


class Loop(_OneOutput):
    """For each point of `space`, `body` gives a value, and `place` an offset in the output."""

    space: Shape
    body: Expr
    place: Index
    guard: Expr = TRUE  # whether to store at that point
    op: str = ""  # that combines the values for one element: add, mul, min or max
    axes: Shape = ()  # along which it combines

    @property
    def stored_inputs(self) -> tuple[Buffer, ...]:
        return (self.output.base,) if self.output.base else ()

    @property
    def kept_shape(self) -> Shape:
        """Its space, with its axes at size 1."""
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.space))

    def describe(self) -> str:
        how = f"{super().describe()} {self.op}".strip()
        along = f" along {list(self.axes)}" if self.axes else ""
        return f"{how}{along}: {self.body}"


class Map(Loop):
    """It stores each value."""


class Reduce(Loop):
    """It combines the values along its axes."""


class Scan(Loop):
    """It combines each prefix of its one axis."""


class Scatter(Loop):
    """It changes its output's base, by atomics if it has an `op`."""


class Write(Loop):
    """It changes one of the graph's inputs, after all that reads it."""

    @property
    def stored_inputs(self) -> tuple[Buffer, ...]:
        return *map(buffer_of, self.reads), *super().stored_inputs


class Matmul(_OneOutput):
    """A matmul or a convolution. Its operands are in the problem's variables for them.

    A weight gradient has its convolution as `unfolding`, and that one's input as `a`. It has a
    matrix for each group, whose rows are the taps and their channels. Its k counts the places.
    """

    problem: Contraction
    a: Expr
    b: Expr
    unfolding: Contraction | None = None

    @property
    def a_variables(self) -> tuple[Variable, ...]:
        return (self.unfolding or self.problem).a_variables

    @property
    def unfolded_a(self) -> Expr:
        """In the problem's own variables."""
        if not (convolution := self.unfolding):
            return self.a
        group, k, row = (variable.index for variable in self.problem.a_variables)
        windows = convolution.windows
        sample, *places = delinearize(k, (convolution.batch, *convolution.shape[2:]))
        *taps, channel = delinearize(row, (*(x.taps for x in windows), convolution.channels))
        indices, inside = [sample, group * convolution.channels + channel], TRUE
        for window, place, tap in zip(windows, places, taps, strict=True):
            indices.append(place * window.stride + tap * window.dilation - window.padding)
            inside &= within(indices[-1], window.size)
        return masked(inside, placed_at(self.a, self.a_variables, indices))

    def describe(self) -> str:
        return f"matmul in {self.problem.precision}: {self.a}, {self.b}"


class Attention(Node):
    """Pairs of lines give scores, those give weights, and the weights sum the streamed lines.

    If the problem has an exponent, the one weight is a logit. The results are then the sum by its
    softmax, the largest logit, and the softmax's denominator.
    """

    results: tuple[Buffer, ...]
    places: Indices  # in each result
    problem: AttentionProblem
    pairs: tuple[tuple[Expr, Expr], ...]
    weights: tuple[Expr, ...]
    summed: tuple[Expr, ...]
    statistics: tuple[Buffer, ...] = ()  # of each query, which every block would compute again
    after_softmax: Expr | None = None  # a linear function of the problem's `share`, as dropout is
    epilogues: tuple[Expr, ...] = ()  # if any, of each sum
    empty_row: float = 0  # what a softmax of no allowed pair gives

    # Which pairs count. masks.Coverage explains these five.
    allowed: Expr = TRUE
    bounds: tuple[Expr, ...] = ()
    interior: tuple[Expr, ...] = ()
    order: Index | None = None
    end: Index | None = None

    # An array, an offset and a value, for each pair. An array with a base has the values added.
    exports: tuple[tuple[Buffer, Index, Expr], ...] = ()

    # Another node's one result: the first pair's held lines, summed by the first weight for each
    # streamed line. This node may compute that too, if the order of adding is free to vary.
    twin: Buffer | None = None
    twin_lines: Indices = ()  # for its element: the sample, head, streamed line and coordinate

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return *self.results, *(buffer for buffer, _, _ in self.exports)

    @property
    def stored_inputs(self) -> tuple[Buffer, ...]:
        return *self.statistics, *(buffer.base for buffer in self.outputs if buffer.base)

    def describe(self) -> str:
        return f"attention in {self.problem.precision}: {', '.join(map(str, self.inputs))}"


@dataclass(frozen=True)
class Symbol:
    """An object of the caller's that is neither a number nor an array, such as a dtype."""

    kind: str
    name: Any


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from views_in(item)


def with_views(value: Any, change: Callable[[View], Any]) -> Any:
    if type(value) is tuple:
        return tuple(with_views(item, change) for item in value)
    return change(value) if isinstance(value, View) else value


class Call(Node):
    """It runs a function of the host's. Its arguments are tuples of views, numbers and symbols."""

    function: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()
    results: tuple[Buffer | None, ...] = ()
    result_types: tuple[Symbol | None, ...] = ()  # A buffer has bytes in place of an unknown type.

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(filter(None, self.results))

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(views_in((self.arguments, self.keywords)))

    @property
    def stored_inputs(self) -> tuple[Buffer, ...]:
        return tuple(view.buffer for view in self.views)

    def describe(self) -> str:
        return f"call {self.function}({', '.join(map(str, self.inputs))})"
