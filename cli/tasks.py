"""List the built-in tasks."""

import argparse
from typing import Any

from .common import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", nargs="?", choices=["bits", "activations", "quant", "functions", "kernels"]
    )


def _row(task: Any, suite: str) -> dict[str, Any]:
    types = {role: list(map(str, getattr(task, role))) for role in ("inputs", "outputs")}
    limits = {"atol": task.atol, "rtol": task.rtol, "banned": list(task.banned)}
    return {"name": task.name, "suite": suite, "summary": task.summary, **types, **limits}


def run(arguments: argparse.Namespace) -> Result:
    from ..envs.tasks.loading import LISTED

    shown = {suite: tasks for suite, tasks in LISTED.items() if arguments.suite in (None, suite)}
    lines = []
    for suite, tasks in shown.items():
        lines += [suite, *(f"  {task.name:<25}{task.summary}" for task in tasks)]
    functions = [task._asdict() | {"source": task.source} for task in shown.pop("functions", ())]
    fields = "name", "summary", "inputs", "outputs", "sizes"
    kernels = [{x: getattr(task, x) for x in fields} for task in shown.pop("kernels", ())]
    rows = [_row(task, suite) for suite, tasks in shown.items() for task in tasks]
    return Result("\n".join(lines), {"tasks": rows, "functions": functions, "kernels": kernels})
