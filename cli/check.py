"""Check a .sass or .ptx file. Exits with 0 if it is right, 1 if wrong, and 2 if unusable."""

import argparse
import math
from pathlib import Path

from .common import Result, add_device, add_task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task(parser)
    add = parser.add_argument
    add("file", metavar="FILE", type=Path)
    add("--exhaustive", action="store_true", help="try every input, if there are at most 2^32")
    add("--time-limit", type=float, default=10, metavar="S", help="for each launch (default 10)")
    add_device(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..envs import Verifier, find_task
    from ..files import read_text

    if not 0 < arguments.time_limit < math.inf:
        raise ValueError(f"--time-limit must be a positive number, not {arguments.time_limit}")
    task, text = find_task(arguments.task), read_text(arguments.file)
    language = {".ptx": "ptx", ".sass": "sass"}.get(arguments.file.suffix.lower())
    with Verifier(task, arguments.device, time_limit=arguments.time_limit) as verifier:
        verdict = verifier.check(text, written_in=language, exhaustive=arguments.exhaustive)
    if verdict.status == "unusable":
        raise ValueError(f"{arguments.file}: {verdict.reason}")
    return Result(str(verdict), verdict.as_json(), int(not verdict.right))
