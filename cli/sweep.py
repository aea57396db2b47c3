"""Run many searches, and compare them. Exits with 0 if all of them ran, and 1 if not."""

import argparse
from typing import Any

from .common import INTERRUPTED, Result, add_device
from .search_options import add_search_options, search_options
from .task_options import add_task_options, task_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--tasks", "--task", required=True, help="suites, names or files, with commas", **many)
    add("--agents", "--agent", help="as for train, with commas (default ppo)", **many)
    add("--seeds", type=int, default=3, metavar="N", help="how many, from --seed on (default 3)")
    add("--out", default="runs/sweep", metavar="DIR", help="default %(default)s")
    add("--resume", action="store_true", help="not needed: a sweep always goes on in its --out")
    add("--workers", type=int, metavar="N", help="runs at once (default: one a GPU, or a core)")
    add("--threads", type=int, default=1, metavar="N", help="of a run's CPU device (default 1)")
    add("--ray", metavar="ADDRESS", help="run on Ray: local, auto or HOST:PORT")
    add_device(parser)
    add_search_options(parser)
    add_task_options(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..agents import sweep

    options = {x: getattr(arguments, x) for x in ("out", "device", "ray", "workers", "threads")}
    options |= search_options(arguments) | task_options(arguments)
    summary = sweep(arguments.tasks, arguments.agents or "ppo", arguments.seeds, **options)
    status = INTERRUPTED if summary.interrupted else int(summary.unfinished > 0)
    return Result(str(summary), summary.as_json(), status)
