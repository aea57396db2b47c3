"""Compile, check and explain a PyTorch model. Exits with 0 if right, 1 if wrong, 3 if unsure."""

import argparse
from pathlib import Path

from .common import Result, add_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="defines Model, get_inputs and get_init_inputs")
    add("--out", type=Path, metavar="DIR", help="for the kernels and a page (default runs/NAME)")
    add("--agent", default="ppo", help="ppo (the default), search, rule, random or module:name")
    add("--measurements", type=int, default=0, metavar="N", help="proposals timed for a kernel")
    add("--atol", type=float, default=0.0, help="an absolute error that cheaper routines may make")
    add("--strict", action="store_true", help="an operation left to PyTorch is an error")
    add("--export", type=Path, metavar="FILE", help="saves the model for nn_ptx.load, unless wrong")
    add_device(parser)


def run(arguments: argparse.Namespace) -> Result:
    from ..envs.tasks.loading import run_file
    from ..files import announced, check_writable
    from ..nn_ptx.backend import Options
    from ..nn_ptx.backend.exporting import export
    from ..nn_ptx.backend.page import PAGE
    from ..nn_ptx.backend.problems import Problem, compile_problem, torch_device

    options = {
        name: getattr(arguments, name) for name in ("agent", "measurements", "atol", "strict")
    }
    folder = arguments.out or Path("runs", arguments.file.stem)
    Options.of(options)
    for path in filter(None, (folder / PAGE, arguments.export)):
        check_writable(path)
    device, module = torch_device(arguments.device), run_file(arguments.file)
    with announced(f"compiling {arguments.file}"):
        problem = Problem(module, device)
        report = compile_problem(problem, options)
    report.write(folder)
    text = f"{report.explanation}\n\n{report.verdict}\nsaved in {folder / PAGE}"
    if arguments.export and report.right is not False:
        choices = {"agent": arguments.agent, "atol": arguments.atol}
        try:
            export(problem.model, problem.inputs, arguments.export, **choices)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{arguments.file} cannot be exported: {cause}") from None
        text += f"\nexported to {arguments.export}"
    return Result(text, report.fields, {True: 0, False: 1, None: 3}[report.right])
