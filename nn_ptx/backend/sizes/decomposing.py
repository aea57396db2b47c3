"""Takes an operator apart while its sizes are still symbols.

Whatever PyTorch assumes of them on the way becomes a condition of the result, and no guard of
Dynamo's, which would trace the whole function again and after a few times give up on it.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..operations import UnsupportedError, decomposition_of
from .symbolic import (
    CannotPadError,
    Size,
    Step,
    SymbolicGraph,
    Value,
    described,
    is_symbolic,
    leaves_of,
    plainest,
)
from .table import composite_of


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._numbers = itertools.count()
        self._values: dict[int, tuple[Value, Tensor]] = {}  # The tensor keeps its id in use.
        self._sharers = Counter[int]()  # of each storage

    def added(self, tree: Any) -> Any:
        def leaf(x: Any) -> Any:
            value = described(x, self._numbers)
            if isinstance(x, Tensor):
                self._values[id(x)] = value, x
                self._sharers[x.untyped_storage()._cdata] += 1
            return value

        return map_aggregate(tree, leaf)

    def known(self, tree: Any) -> Any:
        def leaf(x: Any) -> Any:
            if isinstance(x, Tensor) and id(x) not in self._values:
                raise CannotPadError("it uses a table of constants")
            return self._values[id(x)][0] if isinstance(x, Tensor) else plainest(x)

        return map_aggregate(tree, leaf)

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """A tensor that has no views simply gets a new value."""
        name, target = op.overloadpacket.__name__, args[0]
        functional = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
        if functional is None or self._sharers[target.untyped_storage()._cdata] > 1:
            raise CannotPadError(f"{op} changes a view")
        with self:
            value = functional(*args, **kwargs).to(target.dtype)
        if value.shape != target.shape:
            raise CannotPadError(f"{op} changes a shape")
        self._values[id(target)] = self.known(value), target
        return target

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        if func.__name__.startswith("lift_fresh") and args[0].numel() == 1:
            with _disable_current_modes():
                number = getattr(args[0], "constant", args[0]).item()
            with self:
                return torch.full(args[0].shape, number, dtype=args[0].dtype, device=args[0].device)
        results = func(*args, **kwargs)
        if any(isinstance(x, Tensor) for x in leaves_of(results)):
            given, named = self.known((args, kwargs))
            self.steps.append(Step(func, given, named, self.added(results)))
        return results


def decomposed(step: Step, value_of: Callable[[Size], Any]) -> SymbolicGraph:
    """Its inputs are the step's tensors. `value_of` gives a size's value in the present call."""
    shapes = ShapeEnv()
    meanings: dict[Any, Size] = {}  # of the new symbols
    stand_ins: dict[Size, Any] = {}
    conditions = []

    def stand_in(size: Size) -> Any:
        if not is_symbolic(size) or size in stand_ins:
            return stand_ins.get(size, size) if is_symbolic(size) else size
        value, source = value_of(size), ConstantSource(f"size{len(stand_ins)}")
        if isinstance(value, float):
            symbol = shapes.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
            stand_ins[size] = shapes.create_symfloatnode(symbol, hint=value)
        elif value > 1:
            symbol = shapes.create_symbol(value, source, DimDynamic.DYNAMIC)
            stand_ins[size] = shapes.create_symintnode(symbol, hint=value)
            conditions.append(size > 1)
        else:
            symbol = shapes.create_unspecified_symbol(value, source, DimDynamic.DYNAMIC)
            stand_ins[size] = shapes.create_symintnode(symbol, hint=value)
        meanings[symbol] = size
        return stand_ins[size]

    def fake(x: Any) -> Any:
        if not isinstance(x, Value):
            return stand_in(x)
        return torch.empty(list(map(stand_in, x.shape)), dtype=x.dtype, device=x.device)

    recorder = _Recorder()
    with _disable_current_modes(), FakeTensorMode(shape_env=shapes), enable_python_dispatcher():
        args, kwargs = map_aggregate((step.args, step.kwargs), fake)  # pyright: ignore
        args = [list(x) if isinstance(x, list) else x for x in args]  # Those of FX cannot change.
        tensors = [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        inputs = recorder.added(tensors)
        recorder.added(tensors and [x.detach() for x in tensors])  # None may change in place.
        with recorder:
            results = (composite_of(step.op) or decomposition_of(step.op))(*args, **kwargs)
    if results is NotImplemented:
        raise UnsupportedError(f"there is no rule for {step.op}")
    guards = tuple(guard.expr for guard in shapes.guards)
    graph = SymbolicGraph(tuple(inputs), tuple(recorder.steps), recorder.known(results), guards)
    graph = graph.changed(lambda size: plainest(size.xreplace(meanings)))
    return SymbolicGraph(graph.inputs, graph.steps, graph.outputs, (*graph.conditions, *conditions))
