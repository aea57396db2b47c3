"""The process that compiles and checks single operations, and times them when it is their turn."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...nn_ptx.backend import accuracy, compile_graph
from ...nn_ptx.backend.accuracy.references import AsFlagsAllow
from ...nn_ptx.backend.entry import in_new_frame
from ...nn_ptx.backend.explaining import recording
from ...nn_ptx.backend.trees import tensors_in
from ..cases.operations import Maker
from ..harness.racing import open_beside_torch, peak_bytes, race
from ..harness.results import against_the_best
from ..harness.workers import Outcome, cause_of, own_device, serve
from .operations import groups

Function = Callable[..., Any]


def _with_gradients(function: Function, incoming: Tensor, *inputs: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    with torch.autograd.set_multithreading_enabled(False):  # cuDNN keeps its choices by thread.
        return [result.detach(), *torch.autograd.grad(result, wanted, incoming)]


class _Call(NamedTuple):
    """A case's function, and the arguments for `step`. They are the same each time it is made."""

    function: Function
    inputs: Sequence[Tensor]
    trains: bool

    @classmethod
    def of(cls, name: str, make: Maker, device: torch.device, **settings: Any) -> "_Call":
        torch.manual_seed(0)
        with device:
            function, *inputs = make(**settings)
        if trains := name.endswith("+"):
            with torch.no_grad(), _untuned():
                inputs.insert(0, torch.randn_like(function(*inputs)))
        return cls(function, inputs, trains)

    def step(self, function: Function) -> Function:
        return functools.partial(_with_gradients, function) if self.trains else function

    def compiled(self, **settings: Any) -> Function:
        return self.step(torch.compile(in_new_frame(self.function), dynamic=False, **settings))


def _untuned() -> Any:
    """While others use the card. cuDNN keeps what it picks here apart from its timed choices."""
    return torch.backends.cudnn.flags(True, False, deterministic=True, allow_tf32=True)


def _error(call: _Call, ours: Function) -> float:
    """Raises `WrongResultError` unless ours keeps to the rule of accuracy."""
    reference = call.step(getattr(call.function, "reference", call.function))
    got = ours(*call.inputs)
    with _untuned():
        with AsFlagsAllow():
            eager = reference(*call.inputs)
        exact = accuracy.in_float64(reference, call.inputs)
    accuracy.check(got, eager, exact)
    sides = (tensors_in(x).values() for x in (got, eager if exact is None else exact))
    return max(map(accuracy.relative_error, *sides))


class _Cases:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ready: dict[str, tuple[Maker, dict[str, Function], dict[str, Any]]] = {}

    def _prepare(self, group: str, name: str, seed: int) -> Iterator[Outcome]:
        """The first step compiles, and the second checks."""
        make = groups(seed)[group][name]
        torch.backends.cuda.matmul.allow_tf32 = group == "layers"
        call = _Call.of(name, make, self._device)
        ways = {"ours": call.compiled(backend=compile_graph), "Inductor": call.compiled()}
        if "flex" not in name:  # Its eager form fits in no CUDA graph, and is only for debugging.
            ways["eager"] = call.step(call.function)
        with recording() as ran:
            ways["ours"](*call.inputs)
        with _untuned():
            ways["Inductor"](*call.inputs)
        left = {operator for program, _ in ran for operator, _ in program.fallbacks}
        shapes = " ".join("x".join(map(str, x.shape)) for x in call.inputs[call.trains :])
        more = {"help": ", ".join(sorted(left)), "shapes": f"{call.inputs[0].dtype} {shapes}"}
        ours = ways["ours"]
        if "dropout" in name:
            call = _Call.of(name, make, self._device, dropout_p=0.0)
            ours = call.compiled(backend=compile_graph)
        yield {}
        try:
            self._ready[name] = make, ways, more | {"error": _error(call, ours)}
            outcome = {}
        except accuracy.WrongResultError as error:
            outcome = {"refusal": cause_of(error)}
        del call
        torch.cuda.empty_cache()
        yield outcome

    def _time(self, name: str) -> Iterator[Outcome]:
        make, ways, more = self._ready.pop(name)
        torch.backends.cuda.matmul.allow_tf32 = name.startswith("layer-")
        device, call = open_beside_torch(str(self._device)), _Call.of(name, make, self._device)
        works = {way: functools.partial(function, *call.inputs) for way, function in ways.items()}
        times = race(device, {}, works)
        more["peak_bytes"] = peak_bytes(device, works["ours"])
        more["peer_peak_bytes"] = peak_bytes(device, works["Inductor"])
        del call, works
        torch.cuda.empty_cache()
        yield against_the_best(name, times, **more)

    def steps_of(self, name: str, group: str = "", seed: int = 0) -> Iterator[Outcome]:
        return self._prepare(group, name, seed) if group else self._time(name)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark = True
    serve(_Cases(own_device()).steps_of)
