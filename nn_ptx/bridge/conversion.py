"""A copy of a model whose layers all run in PTX."""

import copy
import functools
import inspect
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from ...ptx_kernels.conv.algorithms import has_added_algorithms
from .conv import Conv2d, Selector, has_hooks, replacements
from .planning import Plan, planned
from .replay import Replays
from .swapping import check_operation, swap_operation, unsupported
from .tracing import TENSOR, UntraceableError, traced

_MOST_PLANS = 32
_DERIVED = re.compile(r"layers\.(conv2d_of_|_tensor_constant)")  # keys that 0.1.0 saved too


class Converted(nn.Module):
    """`layers` is the copy. It is traced once for each way of calling it, and follows its input."""

    def __init__(
        self, model: nn.Module, selector: Selector, precision: str | None, fallback: bool
    ) -> None:
        super().__init__()
        self.layers, self.training = copy.deepcopy(model), model.training
        self._selector, self._precision, self._fallback = selector, precision, fallback
        self._plans: dict[Hashable, Plan | None] = {}
        self._replays = Replays()
        self.register_load_state_dict_pre_hook(_rename_keys)
        parameters = inspect.signature(model.forward).parameters.values()
        needed = [x for x in parameters if x.default is x.empty and "VAR_" not in x.kind.name]
        named = {x.name: TENSOR for x in needed if x.kind == x.KEYWORD_ONLY}
        leaves, structure = pytree.tree_flatten(
            ((TENSOR,) * (len(needed) - len(named) or 1), named)
        )
        self._plan(leaves, structure, list(self.layers.modules()))
        if not isinstance(selector, str) and isinstance(selector, Sequence):
            self._selector = None  # The list was for the convolutions of that call.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plans": {}}

    def _plan(
        self, leaves: list[Any], structure: pytree.TreeSpec, modules: list[nn.Module]
    ) -> tuple[Hashable, Plan | None]:
        """No plan means that the model's own code runs, with only its convolutions in PTX."""
        modes = tuple(x.training for x in modules) if self._fallback else ()
        key = repr(leaves), structure, modes
        if key not in self._plans:
            try:
                plan = planned(
                    self, traced(self, leaves, structure), self._precision, self._fallback
                )
                self._choose_algorithms(plan)
            except UntraceableError as error:
                name, plan = type(self.layers).__name__, None
                reason = f"torch.fx cannot trace it ({error}); swap_operation needs no trace"
                unsupported({f"all of {name} but its convolutions": reason}, self._fallback)
                if not any(isinstance(x, Conv2d) for x in modules):
                    swap_operation(
                        "conv2d", self, self._selector, precision=self._precision, fallback=True
                    )
            self._plans[key] = plan
            if len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
        return key, self._plans[key]

    def _choose_algorithms(self, plan: Plan) -> None:
        nodes = list(filter(plan.is_conv, plan.graph.nodes))
        called = {node.target for node in nodes}
        layers = {x: layer for x, layer in self.named_modules() if x in called}
        layers = {x: layer for x, layer in layers.items() if not isinstance(layer, Conv2d)}
        functional = {node.name: node for node in nodes if node.op == "call_function"}
        layers |= {name: node.kwargs["layer"] for name, node in functional.items()}
        shown = {name.removeprefix("layers."): x for name, x in layers.items()}
        made = replacements(shown, self._selector, self._precision).values()
        for name, layer in zip(layers, made, strict=True):
            if name in functional:
                functional[name].update_kwarg("layer", layer)  # pyright: ignore[reportArgumentType]
            else:
                self.set_submodule(name, layer)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        leaves, structure = pytree.tree_flatten((arguments, options))
        inputs, modules = [x for x in leaves if isinstance(x, torch.Tensor)], list(self.modules())
        leaves = [TENSOR if isinstance(x, torch.Tensor) else x for x in leaves]
        key, plan = self._plan(leaves, structure, modules[1:])
        weights = _weights(modules)
        if inputs and any(x.device != inputs[0].device for x in weights):
            with torch.inference_mode(False):
                weights = _weights(list(self.to(inputs[0].device).modules()))
        if plan is None:
            return self.layers(*arguments, **options)
        work = functools.partial(self._run, plan)
        if plan.changes_an_input or any(map(has_hooks, modules[1:])) or has_added_algorithms():
            return work(inputs)
        return self._replays.run(work, key, inputs, weights)

    def _run(self, plan: Plan, inputs: list[torch.Tensor]) -> Any:
        interpreter = fx.Interpreter(self, graph=plan.graph)
        interpreter.extra_traceback = False
        return _mutable(interpreter.run(inputs))


def _weights(modules: list[nn.Module]) -> list[torch.Tensor]:
    """As `parameters` and `buffers`, which take several times as long."""
    groups = (group for x in modules for group in (x._parameters, x._buffers))
    return [x for group in groups for x in group.values() if x is not None]


def _mutable(result: Any) -> Any:
    """fx has lists and dictionaries of its own."""
    if isinstance(result, dict):
        return {name: _mutable(x) for name, x in result.items()}
    if isinstance(result, list) or type(result) is tuple:
        return (list if isinstance(result, list) else tuple)(map(_mutable, result))
    return result


def _rename_keys(module: Converted, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Takes the original model's names too, and those that 0.1.0 gave a lone layer."""
    own = module.state_dict()
    given = {x.removeprefix(prefix): state.pop(x) for x in list(state) if x.startswith(prefix)}
    is_ours = all(x.startswith("layers.") for x in given)
    readings = [
        {f"layers.{x.removeprefix(start)}": y for x, y in given.items() if not _DERIVED.match(x)}
        for start in (("layers.", "", "layers.0.") if is_ours else ("",))
    ]
    best = max(readings, key=lambda reading: len(reading.keys() & own.keys()))
    if is_ours and given:  # 0.1.0 saved what its trace read, and nothing else.
        read = {str(x.target) for plan in module._plans.values() if plan for x in plan.graph.nodes}
        unread = (x for x in own if not any(f"{x}.".startswith(f"{y}.") for y in read))
        best = {x: y for x, y in best.items() if x in own or not _is_attribute(module, x)}
        best = {x: own[x] for x in unread if read} | best
    state.update({prefix + name: x for name, x in best.items()})


def _is_attribute(module: nn.Module, name: str) -> bool:
    path, _, last = name.rpartition(".")
    return hasattr(dict(module.named_modules()).get(path), last)


def convert(
    model: nn.Module,
    algorithms: Mapping[str, Selector] | Selector = None,
    *,
    precision: str | None = None,
    fallback: bool = False,
) -> nn.Module:
    """A copy of the model for inference, in which every layer runs in PTX.

    `algorithms` is `{"conv2d": choice}`, with a choice as in `swap_operation`. A layer that has no
    PTX kernel is an error, or with `fallback` a warning, and then PyTorch runs it.
    """
    if isinstance(algorithms, Mapping):
        for operation in algorithms:
            check_operation(operation)
        algorithms = next(iter(algorithms.values()), None)
    return Converted(model, algorithms, precision, fallback)
