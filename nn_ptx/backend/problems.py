"""Compiles and checks a problem in KernelBench's format, and writes what came of it."""

import copy
import dataclasses
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils._pytree import tree_map_only

from ...files import Format, write_text
from ...runtime import DeviceError
from ...runtime.opening import parse_device
from . import accuracy
from .entry import compile_graph
from .explaining import Explanation, explain

PAGE, COMPILED = "report.html", Format("ptxgym-compiled", 1)
_NEEDED = ("Model", "get_inputs", "get_init_inputs")


@dataclasses.dataclass
class ProblemReport:
    name: str
    device: str
    explanation: Explanation
    right: bool | None  # None if it could not be checked
    verdict: str

    @property
    def fields(self) -> dict[str, Any]:
        found = dataclasses.asdict(self)
        return COMPILED.stamp(found.pop("explanation") | found)

    def write(self, folder: Path) -> None:
        files = {
            folder / f"kernel_{number}.{kind}": getattr(kernel, kind)
            for number, kernel in enumerate(self.explanation.kernels)
            for kind in ("sass", "ptx")
        }
        for path, text in files.items():
            write_text(path, text)
        COMPILED.write_json(folder / "compiled.json", self.fields)
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        write_text(folder / PAGE, pages.get_template(f"{PAGE}.jinja").render(report=self))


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


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)


@torch.no_grad()
def compile_problem(problem: ModuleType, device: torch.device, options: Any) -> ProblemReport:
    name = Path(str(problem.__file__)).name
    if missing := [x for x in _NEEDED if not callable(getattr(problem, x, None))]:
        raise ValueError(f"{name} must define {', '.join(_NEEDED)}, and lacks {missing[0]}")
    torch.manual_seed(0)
    try:
        with device:
            model, inputs = problem.Model(*problem.get_init_inputs()), problem.get_inputs()
        model, inputs = (
            model.to(device),
            tree_map_only(torch.Tensor, lambda x: x.to(device), inputs),
        )
        before, eager = _random_state(device), copy.deepcopy(model)(*accuracy.copies(inputs))
    except Exception as error:
        raise ValueError(
            f"{name} fails in eager PyTorch: {type(error).__name__}: {error}"
        ) from None
    right, verdict = None, "not checked: it draws random numbers, and ours are not PyTorch's"
    repeats = torch.equal(before, _random_state(device))
    try:
        compiled = torch.compile(
            copy.deepcopy(model), backend=compile_graph, options=options, dynamic=False
        )
        ours = compiled(*accuracy.copies(inputs))
        if repeats:
            exact = accuracy.in_float64(copy.deepcopy(model), inputs)
            accuracy.check(ours, eager, exact, options["atol"])
            right, verdict = True, "right: as near to float64 as twice eager PyTorch's own error"
    except accuracy.WrongResultError as error:
        right, verdict = False, f"wrong: {error}"
    except (NotImplementedError, BackendCompilerFailed) as error:
        raise ValueError(str(getattr(error, "inner_exception", error))) from None
    where = "the CPU device" if device.type == "cpu" else torch.cuda.get_device_name(device)
    return ProblemReport(name, where, explain(model, *inputs, **options), right, verdict)
