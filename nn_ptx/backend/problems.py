"""Compiles and checks a problem in KernelBench's format, and writes what came of it."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils._pytree import tree_map_only

from ...files import Format, write_text
from ...runtime import DeviceError
from ...runtime.opening import parse_device
from . import accuracy
from .entry import compile_graph
from .explaining import Explanation, explain
from .page import PAGE, page_of
from .trees import copies

COMPILED = Format("ptxgym-compiled", 1)
_NEEDED = ("Model", "get_inputs", "get_init_inputs")
_RIGHT = "right: as near to float64 as twice eager PyTorch's own error"
_KERNEL_FILE = re.compile(r"kernel_\d+\.(sass|ptx)")


@dataclasses.dataclass
class ProblemReport:
    name: str
    device: str
    explanation: Explanation
    right: bool | None  # None if the check cannot tell
    verdict: str
    wrong_kernel: int | None = None  # the number of the first

    @property
    def fields(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return COMPILED.stamp(fields.pop("explanation") | fields)

    def write(self, folder: Path) -> None:
        files = {
            folder / f"kernel_{number}.{kind}": getattr(kernel, kind)
            for number, kernel in enumerate(self.explanation.kernels)
            for kind in ("sass", "ptx")
        }
        for path in set(folder.glob("kernel_*")) - files.keys():
            if _KERNEL_FILE.fullmatch(path.name) and (folder / "compiled.json").exists():
                path.unlink()  # An earlier run left it.
        for path, text in files.items():
            write_text(path, text)
        COMPILED.write_json(folder / "compiled.json", self.fields)
        write_text(folder / PAGE, page_of(self))


def torch_device(name: str) -> torch.device:
    """The backend needs no PyCUDA, so PyTorch says which cards there are."""
    kind, index = parse_device(name)
    if kind != "cpu" and (index or 0) < torch.cuda.device_count():
        return torch.device("cuda", index or 0)
    if kind == "cuda":
        raise DeviceError(f"PyTorch finds no {name}; GPUs found: {torch.cuda.device_count()}")
    if kind == "auto":
        print("ptxgym: using the CPU device, because PyTorch finds no GPU", file=sys.stderr)
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    return "the CPU device" if device.type == "cpu" else torch.cuda.get_device_name(device)


class Problem:
    """A model and its inputs, made the same each time."""

    def __init__(self, module: ModuleType, device: torch.device) -> None:
        self.name = Path(str(module.__file__)).name
        self.device = device
        if missing := [x for x in _NEEDED if not callable(getattr(module, x, None))]:
            needed = ", ".join(_NEEDED)
            raise ValueError(f"{self.name} must define {needed}, and lacks {missing[0]}")
        torch.manual_seed(0)
        with self._in_eager():
            with device:
                model = module.Model(*module.get_init_inputs())
                inputs = module.get_inputs()
            self.model = model.to(device)
            self.inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)

    @contextlib.contextmanager
    def _in_eager(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"{self.name} fails in eager PyTorch: {cause}") from None

    def check(self) -> accuracy.CallCheck:
        """It checks `call`, however that was compiled."""
        names = ["the model", *(f"input {n}" for n in range(len(self.inputs)))]
        with self._in_eager():
            return accuracy.CallCheck(call, [self.model, *self.inputs], names)


def call(model: Any, *inputs: Any) -> Any:
    """Compiled, it serves every copy of a model."""
    return model(*inputs)


def _wrong_kernel(problem: Problem, options: Any, explanation: Explanation) -> int | None:
    """The option `verify` looks between the kernels."""
    settings = {"backend": compile_graph, "options": options | {"verify": True}, "dynamic": False}
    try:
        torch.compile(call, **settings)(*copies((problem.model, *problem.inputs)))
    except accuracy.WrongResultError as error:
        wanted = error.kernel and (error.kernel.steps, error.kernel.ptx)
        alike = (n for n, x in enumerate(explanation.kernels) if (x.steps, x.ptx) == wanted)
        return next(alike, None)
    return None


@torch.no_grad()
def compile_problem(problem: Problem, options: Any) -> ProblemReport:
    right = True
    verdict = _RIGHT
    try:
        compiled = torch.compile(call, backend=compile_graph, options=options, dynamic=False)
        if doubt := problem.check()(compiled, options["atol"]).doubt:
            right, verdict = None, f"cannot tell: {doubt}"
    except accuracy.WrongResultError as error:
        right, verdict = False, f"wrong: {error}"
    except (NotImplementedError, BackendCompilerFailed) as error:
        raise ValueError(str(getattr(error, "inner_exception", error))) from None
    explanation = explain(problem.model, *problem.inputs, **options)
    number = _wrong_kernel(problem, options, explanation) if right is False else None
    if number is not None:
        verdict += f". The first wrong kernel is number {number}"
    return ProblemReport(
        problem.name, device_name(problem.device), explanation, right, verdict, number
    )
