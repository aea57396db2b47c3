"""The gallery's programs, which were found on the CPU, checked on a GPU and raced against nvcc."""

import statistics
from typing import Any

from ...envs import SUITES, Verifier
from ...envs.speed.race import checked, peer_bodies
from ...envs.speed.timing import BodyTimer
from ...grammar import Language, lower_body
from ...runtime import Device
from ...runtime.toolchain import ToolError
from ..gallery import gallery
from ..harness.nvcc import Field, raced, racing_device
from ..harness.results import row
from ..peers.experts import EXPERTS

TASKS = tuple(gallery())


def _rows(
    task: str, ours: dict[str, Any], peers: dict[str, Any], **found: Any
) -> list[dict[str, Any]]:
    """The task's name goes to the row with the faster of nvcc's. Times are for one evaluation."""
    ranked = sorted(peers.items(), key=lambda peer: (peer[0] == "expert", peer[1]["seconds"]))
    return [
        row(
            f"{task}/{name}" if rank else task,
            ours["seconds"],
            name,
            peer["seconds"],
            ours["error"],
            peer_error=peer["error"],
            **({} if rank else found),
            details={"peer": peer} if rank else {"ours": ours, "peer": peer},
        )
        for rank, (name, peer) in enumerate(ranked)
    ]


def _prepare(task: str, device: Device) -> Field:
    with Verifier(task, device) as verifier:
        shape, timer = (len(verifier.task.inputs), len(verifier.task.outputs)), BodyTimer(verifier)
        texts = {"ours": gallery()[task]["sass"], "expert": EXPERTS.get(task)}
        bodies = {x: lower_body(verifier.language.parse(y), *shape) for x, y in texts.items() if y}
        bodies |= peer_bodies(verifier.task, device.arch)
        checks = {name: checked(timer, verifier, body) for name, body in bodies.items()}
    if not checks["ours"]["right"]:
        raise ToolError(f"the gallery's program for {task} is wrong on {device.name}")
    return Field(timer, bodies, checks)


def geometric_mean(rows: list[dict[str, Any]], *suites: str) -> float:
    names = {task.name for suite in suites for task in SUITES[suite]}
    return statistics.geometric_mean(x["speedup"] for x in rows if x["case"] in names)


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device, entries, rows = racing_device(device_name, "discovery"), gallery(), []
    tasks = [x for x in TASKS if Language().parse(entries[x]["sass"]).arch <= device.arch]
    for task, results in zip(
        tasks, raced(lambda x: _prepare(x, device), tasks, device), strict=True
    ):
        found = {"program": entries[task]["sass"], "evidence": entries[task]["evidence"]}
        rows += _rows(task, results.pop("ours"), results, **found)
    return device.name, rows
