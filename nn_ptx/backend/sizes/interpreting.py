"""Builds the compiler's graph for a bucket of sizes, from a graph whose sizes are symbols."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from ....compiler.executable.formulas import Symbols
from ....compiler.graph.buffers import Buffer, View
from ....compiler.graph.graph import Graph
from ....compiler.graph.indices import dense_strides
from ....compiler.graph.nodes import Call, Symbol
from ....compiler.graph.padding import Digit
from ....compiler.graph.types import U8
from ..operations import TYPES, UnsupportedError
from ..running.host import as_data
from ..tracing.tracer import Layout, Tracer
from . import movement as movement
from .arguments import Arguments, Range
from .decomposing import decomposed
from .operators import pointwise
from .padded import Padded, Padder, merged
from .symbolic import (
    CannotPadError,
    Step,
    SymbolicGraph,
    Value,
    is_alias,
    is_symbolic,
    leaves_of,
    plainest,
    symbols_in,
)
from .table import padding_rule_of

_DEEPEST = 16  # Some decompositions lead in a circle.
Values = dict[int, Padded]  # by their numbers


class Bucket(NamedTuple):
    """What to compile. A symbol whose range is one value counts as a constant."""

    graph: SymbolicGraph
    fingerprint: str
    symbols: Sequence[sympy.Symbol]
    ranges: tuple[Range, ...]
    given: Symbols  # the sizes of the call that needs it
    variant: int  # The earlier ones have conditions that fail for these sizes.


class PinError(Exception):
    """These symbols must be constants."""

    def __init__(self, reason: str, symbols: Sequence[int]) -> None:
        super().__init__(reason)
        self.symbols = symbols


def _bind(values: Values, described: Any, results: Any) -> None:
    if isinstance(described, Value):
        values[described.number] = results
    elif isinstance(described, list | tuple):
        for pair in zip(described, results, strict=True):
            _bind(values, *pair)


def _looked_up(values: Mapping[int, Any], tree: Any) -> Any:
    return map_aggregate(tree, lambda x: values[x.number] if isinstance(x, Value) else x)


def _as_padded(x: Any) -> Any:
    return Padded.whole(x) if isinstance(x, Tensor) else x


def _without_holes(x: Any) -> Tensor | None:
    is_plain = isinstance(x, Padded) and not any(axis.digits[1:] for axis in x.axes)
    return x.tensor if is_plain else None


class Interpreter:
    def __init__(self, tracer: Tracer, bucket: Bucket) -> None:
        self._tracer, self._bucket = tracer, bucket
        self.arguments = Arguments(tracer.builder, bucket.symbols, bucket.ranges, bucket.given)
        self._pad = Padder(tracer, self.arguments)
        self._values: Values = {}
        self._real: dict[int, Buffer] = {}  # for the values that lie as PyTorch has them
        self._extents: dict[Buffer, tuple[Digit, ...]] = {}
        self._decompositions: dict[str, SymbolicGraph] = {}

    def trace(self, inputs: Sequence[Any]) -> Graph:
        """`inputs` are layouts and numbers, and then the sizes. Raises `PinError`."""
        ranges = zip(self._bucket.symbols, self._bucket.ranges, strict=True)
        pinned = {x: sympy.Integer(ends[0]) for x, ends in ranges if ends and ends[0] == ends[1]}
        graph = self._bucket.graph
        graph = graph.changed(lambda size: plainest(size.xreplace(pinned))) if pinned else graph
        self._pad.unflattened = graph.unflattened
        builder, step = self._tracer.builder, None
        builder.num_inputs = len(inputs)
        try:
            with FakeTensorMode(), torch.no_grad():
                for condition in graph.conditions:
                    self.arguments.require(condition)
                for position, value in enumerate(graph.inputs):
                    if isinstance(value, Value):
                        self._input(value, inputs[position], position)
                for step in graph.steps:
                    self._tracer.step, first = step.number, builder.next_id
                    _bind(self._values, step.results, results := self._top_step(step))
                    self._tracer.note_results(map_aggregate(results, _without_holes), first)
                step = None
                outputs = self._handed(graph.outputs)
        except (CannotPadError, RuntimeError, TypeError, ValueError, IndexError) as error:
            raise self._pin_error(error, step) from error
        return dataclasses.replace(
            builder.finish(outputs), formulas=self.arguments.formulas, extents=self._extents
        )

    def _pin_error(self, error: Exception, step: Step | None) -> PinError:
        """The error may name the sizes. Otherwise it is all of the step's, or of the graph's."""
        blamed = symbols_in(error.args) or symbols_in(step.sizes if step else ())
        symbols = [n for n, x in enumerate(self._bucket.symbols) if x in blamed or not blamed]
        cause = str(error.args[0] if error.args else error).partition("\n")[0]
        return PinError(f"{step.op if step else 'the graph'}: {cause}", symbols)

    def _input(self, value: Value, layout: Layout, position: int) -> None:
        if not self._bucket.graph.inputs[position].varies:
            value = dataclasses.replace(value, shape=layout.shape, strides=layout.strides)
        self._values[value.number] = self._given(value, position=position, aligned=layout.aligned)

    def _given(self, value: Value, **fields: Any) -> Padded:
        """A tensor that comes from PyTorch."""
        axes = tuple(map(self._pad.axis, value.shape))
        fields |= self._pad.layout(value, axes)
        type = TYPES.get(value.dtype, U8)
        buffer = self._tracer.builder.buffer(type, device=str(value.device), **fields)
        self._real[value.number] = buffer
        repeats = zip(axes, value.strides, strict=True)
        is_clean = all(axis.is_full or stride != 0 for axis, stride in repeats)
        return Padded(self._tracer.tensor(buffer, value.dtype), axes, is_clean)

    def _top_step(self, step: Step) -> Any:
        builder = self._tracer.builder
        if not step.sizes or step.op._schema.is_mutable:
            return self._step(step, self._values, 0)
        start = len(builder.nodes)
        try:
            with self._tracer.within(step.op, is_padded=True):
                return self._step(step, self._values, 0)
        except NotImplementedError as error:
            if is_alias(step.op) or not (fallbacks := self._fallbacks_at_fixed_sizes(step)):
                raise CannotPadError("it has no rule for sizes that vary") from error
            builder.take_nodes(start)
            self._tracer.fallbacks += fallbacks
            return self._call(step)

    def _fallbacks_at_fixed_sizes(self, step: Step) -> list[tuple[str, str]]:
        """What runs in PTX once its sizes are known is never left to PyTorch for their sake."""
        fixed = step.changed(self.arguments.value)
        given = [x for x in leaves_of((fixed.args, fixed.kwargs)) if isinstance(x, Value)]

        def alone(*tensors: Tensor) -> list[Any]:
            values = {value.number: x for value, x in zip(given, tensors, strict=True)}
            args, kwargs = _looked_up(values, (fixed.args, fixed.kwargs))
            return [step.op(*args, **kwargs)]

        tracer = Tracer(self._tracer.options)
        with _disable_current_modes():
            tracer.trace(alone, [Layout(x.shape, x.strides, x.dtype, x.device) for x in given])
        return tracer.fallbacks

    def _step(self, step: Step, values: Values, depth: int) -> Any:
        args, kwargs = _looked_up(values, (step.args, step.kwargs))
        if not step.sizes:
            results = self._pad.run(step.op, *args, **kwargs)
            return map_aggregate(results, _as_padded)
        first = self._tracer.builder.next_id
        rule = padding_rule_of(step.op) or (torch.Tag.pointwise in step.op.tags and pointwise)
        results = rule(self._pad, step, *args, **kwargs) if rule else NotImplemented
        if results is NotImplemented:
            results = self._in_parts(step, (args, kwargs), depth)
        results = self._as_announced(results, step.results)
        for x in (x for x in leaves_of(results) if isinstance(x, Padded) and x.tensor.numel()):
            self._note_extents(x, first)
        return results

    def _note_extents(self, x: Padded, first: int) -> None:
        """Nobody needs a new result's padding. Its buffer has the id `first`, or a later one."""
        view = self._pad.view(x)
        is_own = view.buffer.id >= first and view.is_whole and not view.buffer.base
        if is_own and not x.is_clean and view.strides == dense_strides(view.shape, view.order):
            digits = merged(digit for dim in view.order for digit in x.axes[dim].digits)
            self._extents[view.buffer] = tuple(map(self._pad.digit, digits))

    def _as_announced(self, x: Any, value: Any) -> Any:
        """A decomposition may give another shape or type, or a size that a guard makes equal."""
        if isinstance(value, list | tuple):
            return [self._as_announced(*pair) for pair in zip(x, value, strict=True)]
        if not isinstance(value, Value):
            return x
        if not x.tensor.numel() or 0 in value.shape:
            return Padded.whole(torch.empty(value.shape, dtype=value.dtype, device=value.device))
        if len(x.axes) != len(value.shape):
            x = self._pad.reshaped(x, value.shape)
        if x.tensor.dtype is not value.dtype:
            x = self._pad.mapped(x.axes, value, self._pad.view(x).__getitem__)
        axes = []
        for axis, size in zip(x.axes, value.shape, strict=True):
            if axis.size != size:
                self.arguments.require(sympy.Eq(axis.size, size, evaluate=False))
            is_kept = axis.size == size and (is_symbolic(size) or axis.is_full)
            axes.append(axis if is_kept else self._pad.axis(size))
        return self._pad.fitted(x, axes)

    def _in_parts(self, step: Step, given: Any, depth: int) -> Any:
        def form(x: Any) -> Any:
            return (x.shape, x.dtype, x.device) if isinstance(x, Value) else x

        key = repr((step.op, map_aggregate((step.args, step.kwargs), form)))
        if depth > _DEEPEST:
            raise UnsupportedError(f"there is no rule for {step.op}")
        if key not in self._decompositions:
            self._decompositions[key] = decomposed(step, self.arguments.value)
        graph, values = self._decompositions[key], {}
        for condition in graph.conditions:
            self.arguments.require(condition)
        _bind(values, graph.inputs, [x for x in leaves_of(given) if isinstance(x, Padded)])
        for part in graph.steps:
            _bind(values, part.results, self._step(part, values, depth + 1))
        return _looked_up(values, graph.outputs)

    def _call(self, step: Step) -> Any:
        arguments, keywords = self._handed((step.args, tuple(step.kwargs.items())))
        each = step.results if isinstance(step.results, list | tuple) else [step.results]
        values = [x if isinstance(x, Value) else None for x in each]
        results = [x and self._given(x) for x in values]
        self._tracer.builder.add(
            Call,
            function=str(step.op),
            arguments=arguments,
            keywords=keywords,
            results=tuple(x and self._real[x.number] for x in values),
            result_types=tuple(x and as_data(x.dtype) for x in values),
        )
        return results if each is step.results else results[0]

    def _handed(self, tree: Any) -> Any:
        """As PyTorch is to get it."""
        if isinstance(tree, list | tuple):
            return tuple(map(self._handed, tree))
        if is_symbolic(tree):
            return Symbol("input", self.arguments.position(tree))
        if not isinstance(tree, Value):
            return as_data(tree)
        base = tree.base or tree
        buffer = self._stored(base)
        layout = tree.shape, tree.strides, plainest(tree.offset - base.offset)
        if buffer.layout or any(map(is_symbolic, leaves_of(layout))):
            return dataclasses.replace(buffer.view, source=self.arguments.position(layout))
        return View(buffer, *layout)

    def _stored(self, value: Value) -> Buffer:
        """Without its padding, and with the strides that PyTorch has announced."""
        x = self._values[value.number]
        if value.varies and value.number in self._real:
            return self._real[value.number]
        view, builder = self._pad.view(x), self._tracer.builder
        if not value.varies and view.is_whole:
            steps = zip(value.shape, value.strides, view.strides, strict=True)
            is_own = self._real.get(value.number) is view.buffer
            is_free = view.buffer.position is None and view.buffer not in self._real.values()
            if (is_own or is_free) and all(size == 1 or a == b for size, a, b in steps):
                self._real[value.number] = view.buffer
                return view.buffer
        builder.device, builder.origins = str(value.device), ()
        made = builder.map(body=view.__getitem__, **self._pad.layout(value, x.axes))
        self._real[value.number] = made.buffer
        if not value.varies:
            self._values[value.number] = Padded.whole(self._tracer.tensor(made.buffer, value.dtype))
        return made.buffer
