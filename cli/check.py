"""Check a .sass or .ptx file. Exits with 0 if it is right, 1 if wrong, and 2 if unusable."""

import argparse
import contextlib
import math
from pathlib import Path

from .common import Result, add_device
from .task_options import add_task, task_and_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task(parser)
    add = parser.add_argument
    add("file", metavar="FILE", type=Path)
    add("--exhaustive", action="store_true", help="try every input, if there are at most 2^32")
    add("--time-limit", type=float, default=10, metavar="S", help="for each launch (default 10)")
    add("--proof-seconds", type=float, default=20, metavar="S", help="for z3 (default 20)")
    add_device(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..envs import KernelTask, KernelVerifier, Verifier
    from ..files import read_text

    if not 0 < arguments.time_limit < math.inf:
        raise ValueError(f"--time-limit must be a positive number, not {arguments.time_limit}")
    if not 0 <= arguments.proof_seconds < 1e6:
        raise ValueError(f"--proof-seconds must be 0 or more, not {arguments.proof_seconds}")
    text, (task, device) = read_text(arguments.file), task_and_device(arguments)
    language = {".ptx": "ptx", ".sass": "sass"}.get(arguments.file.suffix.lower())
    if isinstance(task, KernelTask):
        if arguments.exhaustive:
            raise ValueError("a kernel's inputs are too many for --exhaustive")
        with contextlib.closing(KernelVerifier(task, device, arguments.time_limit)) as checker:
            verdict = checker.check(text)
    else:
        with Verifier(
            task, device, None, arguments.time_limit, arguments.proof_seconds
        ) as verifier:
            verdict = verifier.check(text, written_in=language, exhaustive=arguments.exhaustive)
    if verdict.status == "unusable":
        raise ValueError(f"{arguments.file}: {verdict.reason}")
    return Result(str(verdict), verdict.as_json(), int(not verdict.right))
