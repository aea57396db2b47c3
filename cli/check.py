"""Check a program or your own function. Exits with 0 if right, 1 if wrong, and 2 if unusable."""

import argparse
import math

from .common import Result, add_device
from .task_options import add_task, task_and_device, task_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task(parser)
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help="a .sass or .ptx file, file.cu:function or file.ptx:function. If TASK is a kernel "
        "task or a KernelBench problem, also CUDA C++ or a language model's reply",
    )
    add("--exhaustive", action="store_true", help="try every input, if there are at most 2^32")
    add("--time-limit", type=float, default=10, metavar="S", help="for each launch (default 10)")
    add("--proof-seconds", type=float, default=20, metavar="S", help="for z3 (default 20)")
    add_device(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..envs.checking.submissions import Submission, check_submission
    from ..envs.problems.loading import is_problem_file, load_problem
    from ..envs.tasks.sources.importing import file_of
    from ..files import read_text

    if not 0 < arguments.time_limit < math.inf:
        raise ValueError(f"--time-limit must be a positive number, not {arguments.time_limit}")
    if not 0 <= arguments.proof_seconds < 1e6:
        raise ValueError(f"--proof-seconds must be 0 or more, not {arguments.proof_seconds}")
    text = read_text(file_of(arguments.file))
    if not is_problem_file(arguments.task):
        task, device = task_and_device(arguments)
    elif any(x not in (None, []) for x in task_options(arguments).values()):
        raise ValueError("a KernelBench problem is checked as it stands, with no option of a task")
    else:
        task, device = load_problem(arguments.task), arguments.device
    limits = arguments.time_limit, arguments.proof_seconds, arguments.exhaustive
    verdict, notes = check_submission(task, Submission(arguments.file, text, device, *limits))
    if verdict.status == "unusable":
        raise ValueError(f"{arguments.file}: {verdict.reason}")
    text = "\n".join([str(verdict), *(f"note: {note}" for note in notes)])
    return Result(text, verdict.as_json() | {"notes": notes}, int(not verdict.right))
