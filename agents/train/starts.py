"""Reads what `--start` names: a program in our language, or a function to lift into it."""

from dataclasses import replace
from pathlib import Path

from ...envs import Task, TaskError
from ...envs.checking.candidates import candidate_body
from ...envs.checking.comparison import WrongResult
from ...envs.lifting.emitter import MAX_LIFTED
from ...envs.lifting.lift import lift_body
from ...envs.tasks.sources.importing import SOURCE
from ...files import FileError, read_text
from ...grammar import Language, Program, SassError, lower_body
from ..common.drafts import UNSOLVED, Draft
from ..common.search import Search


def read_start(search: Search, name: str) -> tuple[Draft | None, Program | None]:
    """An opening for a search from scratch, and a whole program to improve, or None for each."""
    task, scorer = search.task, search.scorer
    try:
        if SOURCE.fullmatch(name):
            return None, _lifted(task, name, scorer.device.arch)
        text = read_text(Path(name))
        program = (scorer.language if scorer.grammar else Language()).parse(text)
        known = all(x.instruction in scorer.language.instructions for x in program.statements)
        short = len(program) <= scorer.rules.max_length
        from_scratch = not (task.origin or search.settings.lift)
        if known and (short or from_scratch) or not 0 < len(program) <= MAX_LIFTED:
            opening = _opening(search, program)
            return opening, program if task.origin and not opening.unsolved else None
        lower_body(program, len(task.inputs), len(task.outputs))
        return None, program
    except (SassError, TaskError, WrongResult) as error:
        raise FileError(f"cannot start from {name} for {task.name}: {error}") from None


def _lifted(task: Task, name: str, arch: int) -> Program:
    lifted = lift_body(task, candidate_body(task, name, arch)[0])
    if lifted.program is None:
        raise TaskError(lifted.obstacle)
    return lifted.program


def _opening(search: Search, program: Program) -> Draft:
    longest, outputs = search.scorer.rules.max_length, len(search.task.outputs)
    if not 0 < len(program) <= longest:
        raise SassError(f"it has {len(program)} instructions, not 1 to {longest}")
    try:
        program.outputs(outputs)
    except SassError:  # An opening need not have all the results.
        draft = search.read(replace(program, results=(*program.outputs(1),) * outputs))
        return draft._replace(results=(UNSOLVED,) * outputs)
    return search.read(program)
