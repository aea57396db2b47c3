"""Search for a program. Exits with 0 if it finds a verified one, and 1 if not."""

import argparse

from .common import INTERRUPTED, Result, add_device
from .search_options import add_search_options, search_options
from .task_options import add_task, task_and_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--agent", help="ppo (the default), a baseline such as enumerate, or module:name")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="go on with the run in --out, or the task's latest")
    add("--show-ptx", action="store_true", help="print the program's PTX as well")
    add_device(parser)
    add_search_options(parser)
    add_task(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..agents import train
    from ..agents.kernels.run import check_same_sizes

    task, device = task_and_device(arguments)
    if arguments.resume and arguments.sizes:
        check_same_sizes(task, arguments.out)
    options = {name: getattr(arguments, name) for name in ("agent", "out", "resume")}
    report = train(task, device=device, **options, **search_options(arguments))
    text = f"{report.ptx}\n{report}" if arguments.show_ptx and report.ptx else str(report)
    fields = report.FORMAT.stamp(report.as_json())
    return Result(text, fields, INTERRUPTED if report.interrupted else int(not report.solved))
