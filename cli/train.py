"""Search for a program. Exits with 0 if it finds a verified one, and 1 if not."""

import argparse

from .common import Result, add_device
from .task_options import add_task, task_and_device

_OPTIONS = ("agent", "seconds", "seed", "arch", "max_instructions", "first", "score_every_episode")
_OPTIONS += ("evaluations", "start", "without", "policy", "grammar", "reward", "costs")
_OPTIONS += ("proof_seconds", "tune")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task(parser)
    add = parser.add_argument
    add("--agent", help="ppo (the default), enumerate, mcmc, random, plain-ppo or module:name")
    add("--seconds", type=float, metavar="S", help="how long to search (default 60)")
    add("--evaluations", type=int, metavar="N", help="or how many candidates to score")
    add("--seed", type=int, metavar="N", help="default 0")
    add("--out", metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="go on with the run in --out, or the task's latest")
    add("--arch", help="use only what this architecture has, as in sm_75 (default: the device's)")
    add(
        "--max-instructions",
        type=int,
        metavar="N",
        help="default 24, or for random, mcmc and plain-ppo 2 and 3 for each output",
    )
    add("--first", action="store_true", default=None, help="stop at the first verified program")
    add(
        "--score-every-episode",
        action="store_true",
        default=None,
        help="compile, verify and time every finished program (slow)",
    )
    add("--start", metavar="FILE", help="a .sass program to improve, repair or finish")
    add("--without", action="append", metavar="PART", help="pretraining, updates or finisher")
    add("--policy", metavar="FILE", help="from `ptxgym pretrain` (default: the one in the package)")
    add("--grammar", metavar="FILE", help="an edited copy of sass.lark")
    add("--reward", metavar="MODULE:NAME", help="a function from an Outcome to PPO's return")
    add("--costs", metavar="FILE", help="from `ptxgym calibrate` (default: Hopper's)")
    add("--proof-seconds", type=float, metavar="S", help="for each proof by z3 (default 5)")
    add("--tune", action="store_true", default=None, help="for a kernel task: then make it faster")
    add("--show-ptx", action="store_true", help="print the program's PTX as well")
    add_device(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..agents import train
    from ..agents.train.folder import REPORT

    task, device = task_and_device(arguments)
    report = train(
        task,
        out=arguments.out,
        device=device,
        resume=arguments.resume,
        **{name: getattr(arguments, name) for name in _OPTIONS},
    )
    text = f"{report.ptx}\n{report}" if arguments.show_ptx and report.ptx else str(report)
    fields = REPORT.stamp({}) | report.as_json()  # A kernel's report names its own format.
    return Result(text, fields, 130 if report.interrupted else int(not report.solved))
