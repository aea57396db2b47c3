"""Pretrain a policy on random programs, for `train --policy`."""

import argparse
from pathlib import Path

from .common import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default=Path("policy.npz"), metavar="FILE", help="default policy.npz")
    add("--steps", type=int, metavar="N", help="default 12,000, as for the policy in the package")
    add("--seed", type=int, default=0, metavar="N", help="default 0")
    add("--grammar", metavar="FILE", help="an edited copy of sass.lark")


def run(arguments: argparse.Namespace) -> Result:
    from ..agents.learned.pretraining import STEPS, pretrain

    steps = STEPS if arguments.steps is None else arguments.steps
    record = pretrain(arguments.out, steps, seed=arguments.seed, grammar=arguments.grammar)
    losses = "{loss:.3f} nats a token on new programs, where the prior has {prior_loss:.3f}"
    return Result(f"{losses.format(**record)}\nsaved in {arguments.out}", record)
