"""Teach the compiler's agent a card: collect timings, fit the cost model, train the policy."""

import argparse
from pathlib import Path

from .common import Result, add_device, add_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(required=True, dest="step", metavar="STEP")

    def step(name: str, about: str) -> argparse.ArgumentParser:
        found = steps.add_parser(name, help=about, description=about)
        where = "where all three steps keep their files (default %(default)s)"
        found.add_argument(
            "--out", type=Path, default=Path("runs/learning"), metavar="DIR", help=where
        )
        add_json(found, argparse.SUPPRESS)
        return found

    collect = step("collect", "Time generated graphs. Once there is a policy, time its proposals.")
    add = collect.add_argument
    add("--tasks", type=int, metavar="N", help="only the first N graphs (default: all 4,062)")
    add("--plans", type=int, default=16, metavar="N", help="of each graph (default 16)")
    add("--seconds", type=float, metavar="S", help="begin no graph after this time")
    add("--workers", type=int, metavar="N", help="processes in all (default: as many as fit)")
    add("--sharing", type=int, default=4, metavar="N", help="processes for a GPU (default 4)")
    add("--ray", metavar="ADDRESS", help="run on Ray: local, auto or HOST:PORT")
    add_device(collect)
    add = step("fit", "Fit the cost model to the timings.").add_argument
    add("--epochs", type=int, default=100, metavar="N", help="default %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    add("--shipped", action="store_true", help="use the timings that come with the package")
    add = step("train", "Train the policy against the cost model. It needs no GPU.").add_argument
    add("--steps", type=int, default=600_000, metavar="N", help="default 600,000")
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    add("--tasks", type=int, metavar="N", help="only the first N graphs of the training split")


def _collect(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.collect import collect

    names = "out", "device", "tasks", "plans", "seconds", "ray", "workers", "sharing"
    found = collect(**{x: getattr(arguments, x) for x in names})
    lines = [f"{found['timings']:,} timings in {arguments.out}", *found["faults"]]
    lines += [f"{found['tasks_left']:,} graphs are left: run it again"] * bool(found["tasks_left"])
    return Result("\n".join(lines), found, int(bool(found["faults"])))


def _fit(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.fit import fit
    from ..envs.compiling.timings import SHIPPED_TIMINGS
    from ..files import markdown_table

    data = SHIPPED_TIMINGS.parent if arguments.shipped else None
    found = fit(arguments.out, arguments.epochs, arguments.seed, data)
    rows = [
        [kind, f"{x['error']:.1%}", *(f"{x[y]:.3f}" if y in x else "" for y in ("rule", "model"))]
        for kind, x in found["validation"].items()
    ]
    titles = ["Validation", "Median error", "The rule's share of the best", "The model's"]
    table = f"{markdown_table(titles, rows)}\n\n" if rows else ""
    return Result(f"{table}cost model for {found['device']} saved in {arguments.out}", found)


def _train(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.train import train

    found = train(arguments.out, arguments.steps, arguments.seed, arguments.tasks)
    speed = f"{found['curve'][-1][1]:.3f} of the rule's speed by the cost model"
    return Result(f"{speed}, after {found['steps']:,} steps\nsaved in {arguments.out}", found)


def run(arguments: argparse.Namespace) -> Result:
    return {"collect": _collect, "fit": _fit, "train": _train}[arguments.step](arguments)
