"""Check a program or your own function. Exits with 0 if right, 1 if wrong, and 2 if unusable."""

import argparse
import contextlib
import math

from .common import Result, add_device
from .task_options import add_task, task_and_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task(parser)
    add = parser.add_argument
    add("file", metavar="FILE", help="a .sass or .ptx file, file.cu:function or file.ptx:function")
    add("--exhaustive", action="store_true", help="try every input, if there are at most 2^32")
    add("--time-limit", type=float, default=10, metavar="S", help="for each launch (default 10)")
    add("--proof-seconds", type=float, default=20, metavar="S", help="for z3 (default 20)")
    add_device(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..envs import KernelTask, KernelVerifier, Verifier
    from ..envs.sources.candidates import check_function
    from ..envs.sources.tasks import SOURCE, file_of
    from ..files import announced, read_text

    if not 0 < arguments.time_limit < math.inf:
        raise ValueError(f"--time-limit must be a positive number, not {arguments.time_limit}")
    if not 0 <= arguments.proof_seconds < 1e6:
        raise ValueError(f"--proof-seconds must be 0 or more, not {arguments.proof_seconds}")
    path, source = file_of(arguments.file), SOURCE.fullmatch(arguments.file)
    text, (task, device) = read_text(path), task_and_device(arguments)
    language = {".ptx": "ptx", ".sass": "sass"}.get(path.suffix.lower())
    is_function, notes = source and (source[3] or language != "ptx"), []
    if isinstance(task, KernelTask):
        if is_function:
            raise ValueError(
                "a whole kernel is checked from a .sass file, or from PTX with an entry"
            )
        if arguments.exhaustive:
            raise ValueError("a kernel's inputs are too many for --exhaustive")
        with contextlib.closing(KernelVerifier(task, device, arguments.time_limit)) as checker:
            verdict = checker.check(text)
    else:
        notes += task.origin.notes if task.origin else ()
        with (
            Verifier(task, device, None, arguments.time_limit, arguments.proof_seconds) as verifier,
            announced("checking, which may take twice --proof-seconds", after=8),
        ):
            if is_function:
                verdict, more = check_function(verifier, arguments.file, arguments.exhaustive)
                notes += more
            else:
                verdict = verifier.check(text, written_in=language, exhaustive=arguments.exhaustive)
    if verdict.status == "unusable":
        raise ValueError(f"{arguments.file}: {verdict.reason}")
    notes = list(dict.fromkeys(notes))
    text = "\n".join([str(verdict), *(f"note: {note}" for note in notes)])
    return Result(text, verdict.as_json() | {"notes": notes}, int(not verdict.right))
