"""List the built-in tasks."""

import argparse

from .common import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=["bits", "activations", "quant"])


def run(arguments: argparse.Namespace) -> Result:
    from ..envs import SUITES

    lines, rows = [], []
    for suite in [arguments.suite] if arguments.suite else SUITES:
        lines.append(suite)
        for task in SUITES[suite]:
            lines.append(f"  {task.name:<25}{task.summary}")
            types = {role: list(map(str, getattr(task, role))) for role in ("inputs", "outputs")}
            limits = {"atol": task.atol, "rtol": task.rtol, "banned": list(task.banned)}
            rows.append(
                {"name": task.name, "suite": suite, "summary": task.summary, **types, **limits}
            )
    return Result("\n".join(lines), {"tasks": rows})
