"""What the default search finds on a GPU, against nvcc on the plain formula."""

import tempfile
from typing import Any

from ..agents import Report, train
from ..runtime import DeviceError, open_device
from ..runtime.toolchain import ToolError, find_tool
from .suites import row

TASKS = ("sigmoid",)


def rows_of(report: Report) -> list[dict[str, Any]]:
    """The task's name goes to the row with the faster peer. Times are for one evaluation."""
    ours = dict(report.timing or {})
    peers = sorted(ours.pop("peers", {}).items(), key=lambda peer: peer[1]["seconds"])
    if not peers:
        raise ToolError(f"{report.task} was not raced: {ours.get('note', 'no program was found')}")
    found = {
        "program": report.sass,
        "evidence": report.evidence,
        "seconds_to_solve": report.seconds_to_solve,
    }
    return [
        row(
            f"{report.task}/{name}" if rank else report.task,
            ours["seconds"],
            name,
            peer["seconds"],
            ours["error"],
            **found,
            details={"ours": ours, "peer": peer},
        )
        for rank, (name, peer) in enumerate(peers)
    ]


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device = open_device("cuda" if device_name in (None, "auto") else device_name)
    if not device.is_gpu:
        raise DeviceError("the discovery suite races nvcc, and so needs a GPU")
    if not find_tool("nvcc"):
        raise ToolError("the discovery suite needs nvcc, which comes with the CUDA toolkit")
    rows = []
    for task in TASKS:
        with tempfile.TemporaryDirectory() as folder:
            rows += rows_of(train(task, device=device, out=folder))
    return device.name, rows
