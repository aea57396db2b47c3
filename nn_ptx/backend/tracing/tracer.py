"""Runs a graph of PyTorch's operators on fake tensors, and builds the compiler's graph from it.

A tensor is a view of the buffer that has its storage, so PyTorch works out every view's strides.
An operator without a rule of ours goes through PyTorch's decomposition of it, if it has one.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ....compiler.graph.buffers import Buffer, View
from ....compiler.graph.builder import GraphBuilder
from ....compiler.graph.expressions import TRUE, Expr
from ....compiler.graph.graph import Graph
from ....compiler.graph.indices import delinearize, dense_strides, linearize
from ....compiler.graph.nodes import Attention, Call, Map, Origin, Reduce, Symbol
from ....compiler.graph.padding import Padding
from ....compiler.graph.terms import rewriter
from ....compiler.graph.types import BOOL, U8, Type
from ..operations import (
    DTYPES,
    TYPES,
    RuntimeNumber,
    Site,
    UnsupportedError,
    decomposition_of,
    rule_of,
)
from ..options import Options
from ..running.host import HAND_WRITTEN, as_data
from ..settings import current
from .listing import Listing

Tensor = torch.Tensor
_LITERALS = (type(None), int, float, complex, str, list, tuple)
_DEEPEST = 24  # Some decompositions lead in a circle.


class Layout(NamedTuple):
    """All that a plan depends on of a real tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool = True
    is_donated: bool = False  # whether nobody needs it afterwards

    @classmethod
    def of(cls, x: Tensor, aligned: bool = True) -> "Layout":
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device, aligned)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Tracer(TorchDispatchMode):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.fallbacks: list[tuple[str, str]] = []  # each operation's name, and the reason
        self.builder, self.options, self._depth = GraphBuilder(), options, 0
        self.padding: Padding | None = None  # for the rules, while sizes vary
        self.step = 0  # the number of the operation that is being traced
        # By a buffer's name: the step whose result it holds in the end, and which of its results.
        self.held: dict[str, tuple[int, int]] = {}
        self._buffers: dict[int, tuple[Buffer, Tensor]] = {}  # The tensor keeps its storage alive.
        self._passed: dict[int, Symbol] = {}  # inputs that are no literals, such as a `DeviceMesh`

    def trace(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Graph:
        """`inputs` are layouts and numbers."""
        with FakeTensorMode(), torch.no_grad():
            given = [x.empty() if isinstance(x, Layout) else x for x in inputs]
            self.builder.num_inputs = len(given)
            for position, value in enumerate(given):
                if isinstance(value, Tensor):
                    self._opaque(value, position=position, aligned=inputs[position].aligned)
                elif not isinstance(value, _LITERALS):
                    self._passed[id(value)] = Symbol("input", position)
            with self:
                is_listed = isinstance(function, Listing)
                results = function.run(given, self._watched) if is_listed else function(*given)
            return self.builder.finish(self._described(results))

    def _watched(self, step: int, call: Callable[[], Any]) -> Any:
        self.step, first = step, self.builder.next_id
        results = call()
        self.note_results(results, first)
        return results

    def note_results(self, results: Any, first: int) -> None:
        """Of this step. Those count whose buffers have the id `first`, or a later one."""
        for index, x in enumerate(results if isinstance(results, list | tuple) else [results]):
            if isinstance(x, Tensor) and x.untyped_storage()._cdata in self._buffers:
                view = self.view(x)
                if view.buffer.id >= first and view == view.buffer.view and x.dtype in TYPES:
                    self.held[repr(view.buffer.memory)] = self.step, index

    def _described(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._described, value))
        if isinstance(value, Tensor):
            if self.view(value).buffer.layout:  # PyTorch must get it with its padding.
                view = self.view(value)
                self.builder.device = view.buffer.device
                return self.builder.map(view.shape, view.__getitem__)
            return self.view(value)
        return value if isinstance(value, View) else self._passed.get(id(value)) or as_data(value)

    def view(self, x: Tensor) -> View:
        if x.untyped_storage()._cdata not in self._buffers:
            raise UnsupportedError("it uses a table of constants")
        buffer, _ = self._buffers[x.untyped_storage()._cdata]
        return View(buffer, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def _bind(self, x: Tensor, buffer: Buffer) -> Tensor:
        self._buffers[x.untyped_storage()._cdata] = buffer, x
        return x

    def tensor(self, buffer: Buffer, dtype: torch.dtype) -> Tensor:
        layout = Layout(buffer.shape, buffer.strides, dtype, torch.device(buffer.device))
        return self._bind(layout.empty(), buffer)

    def _opaque(self, x: Tensor, **fields: Any) -> Buffer:
        """A buffer that no kernel of ours computes."""
        type = TYPES.get(x.dtype, U8)
        buffer = self.builder.buffer(type, x.shape, x.stride(), device=str(x.device), **fields)
        self._bind(x, buffer)
        return buffer

    def call(self, function: str, results: Any, *arguments: Any, **keywords: Any) -> Any:
        """Returns fresh tensors like the results."""
        given, named = self._described((arguments, tuple(keywords.items())))
        results = _fresh(results)
        each = results if isinstance(results, list | tuple) else [results]
        self.builder.add(
            Call,
            function=function,
            arguments=given,
            keywords=named,
            results=tuple(self._opaque(x) if isinstance(x, Tensor) else None for x in each),
            result_types=tuple(as_data(x.dtype) if isinstance(x, Tensor) else None for x in each),
        )
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        start = len(self.builder.nodes)
        try:
            with self.within(func):
                return self._lowered(func, args, kwargs)
        except RuntimeError as error:
            if self._depth or func._schema.is_mutable:
                raise
            self.builder.take_nodes(start)
            name = f"{func.namespace}.{func.overloadpacket.__name__}"
            self.fallbacks.append((name, str(error).partition("\n")[0]))
            return self.call(str(func), func(*args, **kwargs), *args, **kwargs)

    @contextlib.contextmanager
    def within(self, op: Any, is_padded: bool = False) -> Iterator[None]:
        """All that is traced meanwhile is a part of this operator."""
        if not self._depth:
            self.builder.origins = (Origin(op.overloadpacket.__name__, self.step, is_padded),)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _lowered(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            return self._in_place(op, args, kwargs)
        first = self.builder.next_id
        results = op(*args, **kwargs)
        given = _tensors(args, kwargs)
        made = _tensors(results)
        if op.__name__.startswith("lift_fresh") and _is_small_constant(args[0]):
            return self._constant(args[0])
        if made and all(_is_view(x, given) for x in made):
            return self._checked_views(results)
        if not made and results is not None:  # a size, or another fact about a tensor
            return results
        if op is torch.ops.aten._to_copy.default and made[0].device != given[0].device:
            return self.call("moved", results, *args, **kwargs)
        if str(op) == HAND_WRITTEN:
            return self.call(str(op), results, *args)
        for x in given + made:
            if x.dtype not in TYPES or x.layout != torch.strided or x.is_meta or x.is_conj():
                raise UnsupportedError(f"it has a tensor of {x.dtype}, on {x.device}")
        if rule := rule_of(op):
            return self._laid_out(self._by_rule(rule, args, kwargs, results), results, first)
        if self._depth > _DEEPEST:
            raise UnsupportedError(f"there is no rule for {op}")
        with self:
            parts = decomposition_of(op)(*args, **kwargs)
        if parts is NotImplemented:
            raise UnsupportedError(f"there is no rule for {op}")
        if self._depth > 1:
            return parts
        # Later views count on the strides that the operator itself gives.
        return self._laid_out(tree_map_only(Tensor, self.view, parts), results, first)

    def _by_rule(self, rule: Callable[..., Any], args: Any, kwargs: Any, results: Any) -> Any:
        device = (_tensors(results) or _tensors(args))[0].device

        def here(x: Tensor | RuntimeNumber) -> View | Expr:
            if isinstance(x, RuntimeNumber):
                return x.value
            is_elsewhere = x.device != device
            if is_elsewhere and x.is_cpu and not x.ndim:
                return self._scalar_on(device, self.view(x))
            return self.view(
                self.call("moved", x.to(device), x, device=device) if is_elsewhere else x
            )

        def call(function: str, shape: Sequence[int], type: Type, *arguments: Any) -> View:
            like = torch.empty(shape, dtype=DTYPES[type], device=device)
            return self.view(self.call(function, like, *arguments))

        views, options = tree_map_only((Tensor, RuntimeNumber), here, (args, kwargs))
        self.builder.device = str(device)
        site = Site(self.builder, args, results, self.options, current(), call, self.padding)
        return rule(site, *views, **options)

    def _scalar_on(self, device: torch.device, scalar: View) -> View:
        """One of the host's, such as a learning rate. What is computed from it moves along."""
        maker = self.builder.producers.get(scalar.buffer)

        @rewriter
        def moved(term: Any) -> Any:
            return self._scalar_on(device, term.arguments[0])[()] if term.op == "read" else term

        def made() -> View:
            is_plain = maker and not any(read.arguments[0].shape for read in maker.reads)
            if isinstance(maker, Map) and not maker.space and is_plain:
                body = moved(maker.body)
                self.builder.device = str(device)
                return self.builder.map((), lambda _: body)
            like = torch.empty((), dtype=DTYPES[scalar.type], device=device)
            return self.view(self.call("filled", like, scalar, device))

        return self.builder.once((scalar, device), made)

    def _is_new(self, buffer: Buffer, first: int) -> bool:
        """Whether no other result can have it. Its id is `first` or a later one."""
        is_last = buffer.id == self.builder.next_id - 1
        has_siblings = isinstance(self.builder.producers.get(buffer), Attention | Reduce)
        has_siblings |= buffer.type is BOOL  # as dropout's mask has, which its other result reads
        return buffer.id >= first and (is_last or has_siblings)

    def _laid_out(self, made: Any, results: Any, first: int) -> Any:
        """Gives each result the buffer that was made for it, if that is new, or else a copy."""
        if isinstance(results, list | tuple):
            each = [self._laid_out(*pair, first) for pair in zip(made, results, strict=True)]
            return each if isinstance(results, list) else tuple(each)
        if results is None or made is None:
            return None
        result = _fresh(results)
        shape = tuple(result.shape)
        type = TYPES[result.dtype]
        if isinstance(made, View):
            lies_right = made == View(made.buffer, shape, result.stride()) and made.type is type
            if lies_right and self._is_new(made.buffer, first):
                return self._bind(result, made.buffer)
            made = _reshaped(made, shape)
        self.builder.device = str(result.device)
        body = made if result.numel() else lambda _: TRUE
        copy = self.builder.map(shape, lambda i: body(i).to(type), result.stride())
        return self._bind(result, copy.buffer)

    def _checked_views(self, results: Any) -> Any:
        if any(view.end > view.buffer.storage_size for view in map(self.view, _tensors(results))):
            raise UnsupportedError("it reaches outside its tensor")
        return results

    def _constant(self, x: Any) -> Tensor:
        """One that a decomposition has made with `torch.tensor`."""
        with self:
            return torch.full(x.shape, _constant_of(x), dtype=x.dtype, device=x.device)

    def _in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The graph's own are copies into its inputs. A decomposition's replace a buffer."""
        name, target = op.overloadpacket.__name__, args[0]
        functional = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if not name.endswith("_") or functional is None or not isinstance(target, Tensor):
            raise UnsupportedError(f"{op} changes its arguments")
        with self:
            value = functional(*args, **kwargs)
        place = self.view(target)
        source = self.view(value)
        whole = place.buffer.view
        graph = self.builder
        graph.device = str(target.device)
        if self._depth == 1 and whole.buffer.position is not None:
            graph.write(place, source)
            return target
        if place == whole:
            changed = graph.map(whole.shape, lambda i: source[i].to(whole.type), whole.strides)
        else:
            start = graph.map(whole.shape, whole.__getitem__, whole.strides)

            def update(i: Any) -> Any:
                return [linearize(i, place.strides, place.offset)], source[i].to(whole.type), TRUE

            flattened = replace(start, shape=(start.buffer.storage_size,), strides=(1,))
            changed = graph.scatter("", flattened, place.shape, update)
        return self._bind(target, changed.buffer)


def _tensors(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def _fresh(results: Any) -> Any:
    """A fake result may share its storage with an argument, or start within one."""
    return tree_map_only(Tensor, lambda x: Layout.of(x).empty(), results)


def _is_view(x: Tensor, given: list[Tensor]) -> bool:
    def shares(y: Tensor) -> bool:
        alike = (x.dtype, x.is_conj(), x.is_neg()) == (y.dtype, y.is_conj(), y.is_neg())
        return alike and x.untyped_storage()._cdata == y.untyped_storage()._cdata

    return x.layout == torch.strided and any(map(shares, given))


def _is_small_constant(x: Tensor) -> bool:
    return x.numel() == 1 and (not isinstance(x, FakeTensor) or x.constant is not None)


def _constant_of(x: Any) -> Any:
    with unset_fake_temporarily(), torch._C._DisableTorchDispatch():
        return getattr(x, "constant", x).item()


def _reshaped(view: View, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    if view.shape == shape:
        return view.__getitem__
    return lambda i: view[delinearize(linearize(i, dense_strides(shape)), view.shape)]
