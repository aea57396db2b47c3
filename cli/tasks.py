"""List the built-in tasks."""

import argparse

from .common import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", nargs="?", choices=["bits", "activations", "quant", "functions", "kernels"]
    )


def run(arguments: argparse.Namespace) -> Result:
    from ..envs import KERNELS, SUITES
    from ..envs.tasks.suites.functions import FUNCTIONS

    lines, rows = [], []
    for suite in (name for name in SUITES if arguments.suite in (None, name)):
        lines.append(suite)
        for task in SUITES[suite]:
            lines.append(f"  {task.name:<25}{task.summary}")
            types = {role: list(map(str, getattr(task, role))) for role in ("inputs", "outputs")}
            limits = {"atol": task.atol, "rtol": task.rtol, "banned": list(task.banned)}
            rows.append(
                {"name": task.name, "suite": suite, "summary": task.summary, **types, **limits}
            )
    functions = []
    for name, entry in FUNCTIONS.items() if arguments.suite in (None, "functions") else ():
        lines += ["functions"] * (not functions) + [f"  {name:<25}{entry.summary}"]
        functions.append(entry._asdict() | {"source": entry.source})
    kernels = []
    for task in KERNELS.values() if arguments.suite in (None, "kernels") else ():
        lines += ["kernels"] * (not kernels) + [f"  {task.name:<25}{task.summary}"]
        kernels.append(
            {x: getattr(task, x) for x in ("name", "summary", "inputs", "outputs", "sizes")}
        )
    return Result("\n".join(lines), {"tasks": rows, "functions": functions, "kernels": kernels})
