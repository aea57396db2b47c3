"""The process that compiles one side of a network. That of `torch.compile` then times all sides."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import nn_ptx
from ...nn_ptx.backend import accuracy, compile_graph
from ..cases.models import case_of, exact_results
from ..harness.results import row
from ..harness.workers import Outcome, own_device, serve
from .models_worker import call_times


class _FirstResult(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        results = self.model(x)
        return results if isinstance(results, torch.Tensor) else results[0]


@torch.no_grad()
def _steps(device: torch.device, name: str, side: str, folder: str) -> Iterator[Outcome]:
    case = case_of(name, device)  # It has the same weights in each process.
    model, x = _FirstResult(case.model), case.given.contiguous()
    exported, package = Path(folder, "model.ptxgym"), Path(folder, "model.pt2")
    exported.parent.mkdir(parents=True, exist_ok=True)
    inductor: Any = torch._inductor  # pyright: ignore[reportAttributeAccessIssue]
    compiled = torch.compile(model, backend=compile_graph)
    if side == "ours":
        np.save(
            Path(folder, "input.npy"), (x.float() if x.is_floating_point() else x).cpu().numpy()
        )
        nn_ptx.export(model, (x,), exported)
    elif side == "AOTInductor":
        unfinished = package.with_stem("unfinished")
        program = torch.export.export(model, (x,))
        inductor.aoti_compile_and_package(program, package_path=str(unfinished))
        unfinished.rename(package)
    else:
        compiled(x)
    yield {}
    ways: dict[str, Any] = {"ours": nn_ptx.load(exported, str(device)), "torch.compile": compiled}
    if package.exists():
        ways["AOTInductor"] = inductor.aoti_load_package(str(package))
    (exact,) = exact_results(name, device)
    accuracy.check(ours := torch.from_dlpack(ways["ours"](x)), model(x), exact)
    times = call_times(case, {side: functools.partial(way, x) for side, way in ways.items()})
    seconds, error = times.pop("ours"), accuracy.relative_error(ours, exact)
    yield row(name, seconds, "torch.compile", times["torch.compile"], error, seconds_by_peer=times)


if __name__ == "__main__":
    serve(functools.partial(_steps, own_device()))
