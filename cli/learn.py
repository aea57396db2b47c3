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
    add("--tasks", type=int, metavar="N", help="only the first N graphs (default: all 2,126)")
    add("--plans", type=int, default=16, metavar="N", help="of each graph (default 16)")
    add("--seconds", type=float, metavar="S", help="begin no graph after this time")
    add("--workers", type=int, metavar="N", help="processes in all (default: as many as fit)")
    add("--sharing", type=int, default=4, metavar="N", help="processes for a GPU (default 4)")
    add("--ray", metavar="ADDRESS", help="run on Ray: local, auto or HOST:PORT")
    add_device(collect)


def run(arguments: argparse.Namespace) -> Result:
    from ..agents.scheduling.collect import collect

    names = "out", "device", "tasks", "plans", "seconds", "ray", "workers", "sharing"
    found = collect(**{x: getattr(arguments, x) for x in names})
    lines = [f"{found['timings']:,} timings in {arguments.out}", *found["faults"]]
    lines += [f"{found['tasks_left']:,} graphs are left: run it again"] * bool(found["tasks_left"])
    return Result("\n".join(lines), found, int(bool(found["faults"])))
