"""Runs a graph of PyTorch's operators on fake tensors, and builds the compiler's graph from it.

A tensor is a view of the node that owns its storage, so PyTorch works out every view's strides.
An operator without a rule of ours goes through PyTorch's decomposition of it, if it has one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...compiler.graph.expressions import TRUE
from ...compiler.graph.indices import delinearize, dense_strides, linearize
from ...compiler.graph.nodes import CALL, INPUT, PART, RESULT, Graph, Node, View
from ...compiler.graph.types import U8, Type
from .operations import DTYPES, TYPES, Site, UnsupportedError, decomposition_of, rule_of
from .settings import current

Tensor = torch.Tensor
_LITERALS = (type(None), int, float, complex, str, list, tuple)
_DEEPEST = 24  # Some decompositions lead in a circle.


class Layout(NamedTuple):
    """Of a real tensor."""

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


class Passed(NamedTuple):
    """An input that is neither a tensor nor a number, such as a `DeviceMesh`."""

    position: int


class Call(NamedTuple):
    function: str  # as the wrapper spells it
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Node | None]


class Tracer(TorchDispatchMode):
    def __init__(self, atol: float) -> None:
        super().__init__()
        self.graph, self.fallbacks, self._atol, self._depth = Graph(), [], atol, 0
        self._nodes: dict[int, tuple[Node, Tensor]] = {}  # The tensor keeps its storage alive.
        self._passed: dict[int, Passed] = {}

    def trace(self, function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        """`inputs` are layouts and numbers. In what it returns, views stand for tensors."""
        with FakeTensorMode(), torch.no_grad():
            given = [x.empty() if isinstance(x, Layout) else x for x in inputs]
            for position, x in enumerate(given):
                if isinstance(x, Tensor):
                    self._opaque(INPUT, x, detail=position, aligned=inputs[position].aligned)
                elif not isinstance(x, _LITERALS):
                    self._passed[id(x)] = Passed(position)
            with self:
                results = function(*given)
            return [*map(self._described, results)]

    def _described(self, x: Any) -> Any:
        return self.view(x) if isinstance(x, Tensor) else self._passed.get(id(x), x)

    def view(self, x: Tensor) -> View:
        if x.untyped_storage()._cdata not in self._nodes:
            raise UnsupportedError("it uses a table of constants")
        node = self._nodes[x.untyped_storage()._cdata][0]
        return View(node, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def _bind(self, x: Tensor, node: Node) -> Tensor:
        self._nodes[x.untyped_storage()._cdata] = node, x
        return x

    def _opaque(self, kind: str, x: Tensor, **fields: Any) -> Node:
        self.graph.device, layout = str(x.device), {"shape": tuple(x.shape), "strides": x.stride()}
        node = self.graph.add(kind, TYPES.get(x.dtype, U8), **layout, **fields)
        self._bind(x, node)
        return node

    def call(self, function: str, results: Any, *arguments: Any, **keywords: Any) -> Any:
        """Returns fresh tensors like the results."""
        arguments, keywords = tree_map(self._described, (arguments, keywords))
        views = tuple(x for x in tree_leaves((arguments, keywords)) if isinstance(x, View))
        call = Call(function, arguments, keywords, [])
        node, results = self.graph.add(CALL, U8, views=views, detail=call), _fresh(results)
        for x in results if isinstance(results, list | tuple) else [results]:
            made = isinstance(x, Tensor) and self._opaque(RESULT, x, base=node, detail=Layout.of(x))
            call.results.append(made or None)
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, start = kwargs or {}, len(self.graph.nodes)
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if not self._depth:
            self.graph.origin = func.overloadpacket.__name__
        self._depth += 1
        try:
            return self._lowered(func, args, kwargs)
        except RuntimeError as error:
            if self._depth > 1 or func._schema.is_mutable:
                raise
            del self.graph.nodes[start:]
            name = f"{func.namespace}.{func.overloadpacket.__name__}"
            self.fallbacks.append((name, str(error).partition("\n")[0]))
            function = "lstm_layer" if name == "aten.mkldnn_rnn_layer" else f"torch.ops.{func}"
            return self.call(function, func(*args, **kwargs), *args, **kwargs)
        finally:
            self._depth -= 1

    def _lowered(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            return self._in_place(op, args, kwargs)
        results, first = op(*args, **kwargs), len(self.graph.nodes)
        given, made = _tensors(args, kwargs), _tensors(results)
        if op.__name__.startswith("lift_fresh") and _is_small_constant(args[0]):
            return self._constant(args[0])
        if made and all(_is_view(x, given) for x in made):
            return self._checked_views(results)
        if not made and results is not None:  # a size, or another fact about a tensor
            return results
        if op is torch.ops.aten._to_copy.default and made[0].device != given[0].device:
            return self.call("moved", results, *args, **kwargs)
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

        def here(x: Tensor) -> View:
            if x.device != device:
                x = self.call("moved", x.to(device), x, device=device)
            return self.view(x)

        def call(function: str, shape: Sequence[int], type: Type, *arguments: Any) -> View:
            like = torch.empty(shape, dtype=DTYPES[type], device=device)
            view = self.view(self.call(function, like, *arguments))
            self.graph.device = str(device)
            return view

        views, options = tree_map_only(Tensor, here, (args, kwargs))
        self.graph.device = str(device)
        return rule(Site(self.graph, args, results, self._atol, current(), call), *views, **options)

    def _laid_out(self, found: Any, results: Any, first: int) -> Any:
        """Gives each result the node that was found for it, if that is new, or else a copy."""
        if isinstance(results, list | tuple):
            found = [self._laid_out(*pair, first) for pair in zip(found, results, strict=True)]
            return found if isinstance(results, list) else tuple(found)
        if results is None or found is None:
            return None
        results = _fresh(results)
        shape, strides, type = tuple(results.shape), results.stride(), TYPES[results.dtype]
        if isinstance(found, View):
            is_last = found.node.rank == len(self.graph.nodes) - 1 or found.node.kind == PART
            is_new = is_last and found.node.rank >= first
            if is_new and found == View(found.node, shape, strides) and found.type is type:
                return self._bind(results, found.node)
            found = _reshaped(found, shape) if results.numel() else None
        self.graph.device = str(results.device)
        body = (
            (lambda i: found(i).to(type))
            if results.numel() and found
            else (lambda _: TRUE.to(type))
        )
        return self._bind(results, self.graph.map(shape, body, strides).node)

    def _checked_views(self, results: Any) -> Any:
        for view in map(self.view, _tensors(results)):
            last = linearize([size - 1 for size in view.shape], view.strides, view.offset).constant
            if all(view.shape) and last >= view.node.storage_size:
                raise UnsupportedError("it reaches outside its tensor")
        return results

    def _constant(self, x: Any) -> Tensor:
        """One that a decomposition has made with `torch.tensor`."""
        with self:
            return torch.full(x.shape, _constant_of(x), dtype=x.dtype, device=x.device)

    def _in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The graph's own are copies into its inputs. A decomposition's replace a node."""
        name, target = op.overloadpacket.__name__, args[0]
        functional = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if not name.endswith("_") or functional is None or not isinstance(target, Tensor):
            raise UnsupportedError(f"{op} changes its arguments")
        with self:
            value = functional(*args, **kwargs)
        place, source, graph = self.view(target), self.view(value), self.graph
        whole, graph.device = place.node.view, str(target.device)
        if self._depth == 1 and whole.node.kind == INPUT:
            graph.write(place, source)
            return target
        if place == whole:
            changed = graph.map(whole.shape, lambda i: source[i].to(whole.type), whole.strides)
        else:
            start = graph.map(whole.shape, whole.__getitem__, whole.strides)

            def update(i: Any) -> Any:
                return [linearize(i, place.strides, place.offset)], source[i].to(whole.type), TRUE

            flattened = replace(start, shape=(start.node.storage_size,), strides=(1,))
            changed = graph.scatter("", flattened, place.shape, update)
            changed.node.shape, changed.node.strides = whole.shape, whole.strides
        return self._bind(target, changed.node)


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
