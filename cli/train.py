"""Search for a program. Exits with 0 if it finds a verified one, and 1 if not."""

import argparse

from .common import Result, add_device, add_task

_OPTIONS = ("agent", "seconds", "seed", "arch", "max_instructions", "first", "score_every_episode")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task(parser)
    add = parser.add_argument
    add("--agent", help="ppo (the default), or random for the baseline")
    add("--seconds", type=float, metavar="S", help="how long to search (default 60)")
    add("--seed", type=int, metavar="N", help="default 0")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="go on with the run in --out, or the task's latest")
    add("--arch", help="use only what this architecture has, as in sm_75 (default: the device's)")
    add(
        "--max-instructions",
        type=int,
        metavar="N",
        help="default 5, and 3 more for each further output",
    )
    add("--first", action="store_true", default=None, help="stop at the first verified program")
    add(
        "--score-every-episode",
        action="store_true",
        default=None,
        help="compile, verify and time every finished program (slow)",
    )
    add("--show-ptx", action="store_true", help="print the program's PTX as well")
    add_device(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..agents import train
    from ..agents.train.folder import REPORT

    report = train(
        arguments.task,
        out=arguments.out,
        device=arguments.device,
        resume=arguments.resume,
        **{name: getattr(arguments, name) for name in _OPTIONS},
    )
    text = f"{report.ptx}\n{report}" if arguments.show_ptx and report.ptx else str(report)
    return Result(
        text, REPORT.stamp(report.as_json()), 130 if report.interrupted else int(not report.solved)
    )
