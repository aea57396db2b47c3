"""The settings of a search, for `train` and `sweep`."""

import argparse
from typing import Any

_SWITCH = {"action": "store_true", "default": None}
_ON_OR_OFF = {"action": argparse.BooleanOptionalAction, "default": None}
_COUNT, _SECONDS = {"type": int, "metavar": "N"}, {"type": float, "metavar": "S"}
_FILE = {"metavar": "FILE"}
_OPTIONS: dict[str, tuple[dict[str, Any], str]] = {
    "seconds": (_SECONDS, "how long to search (default 60)"),
    "evaluations": (_COUNT, "or how many candidates to score"),
    "seed": (_COUNT, "default 0"),
    "arch": ({}, "use only what this architecture has, as in sm_75 (default: the device's)"),
    "max_instructions": (_COUNT, "default 24, or without a finisher 2 and 3 for each output"),
    "first": (_SWITCH, "stop at the first verified program"),
    "score_every_episode": (_SWITCH, "compile, verify and time every finished program (slow)"),
    "start": (_FILE, "a .sass program to improve, repair or finish, or file.cu:function"),
    "lift": (_SWITCH, "start from a NumPy reference on integers, and not from scratch"),
    "without": ({"action": "append", "metavar": "PART"}, "pretraining, updates or finisher"),
    "policy": (_FILE, "a run's policy.npz to start from, or one from `ptxgym pretrain`"),
    "grammar": (_FILE, "an edited copy of sass.lark"),
    "reward": ({"metavar": "MODULE:NAME"}, "a function from an Outcome to PPO's return"),
    "costs": (_FILE, "from `ptxgym calibrate` (default: Hopper's)"),
    "proof_seconds": (_SECONDS, "for each proof by z3 (default 5)"),
    "guard": (_ON_OR_OFF, "best.cuh calls the original outside --range, if it must (default on)"),
    "tune": (_SWITCH, "for a kernel task: then make it faster"),
}


def add_search_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the search")
    for name, (form, help) in _OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", help=help, **form)


def search_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _OPTIONS}
