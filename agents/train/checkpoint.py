"""Saves a search and its agent, and brings them back. Nothing is pickled."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ...files import FileError, read_text, write_text
from ...grammar import TABLE, Instruction, Language, SassError
from ...grammar.code import encode
from ..common.folder import CHECKPOINT
from ..common.search import Agent, Progress, Search
from ..improver.improver import Improver

Checkpoint = tuple[dict[str, Any], dict[str, np.ndarray]]


def save(folder: Path, search: Search, agent: Agent) -> None:
    nearest = search.closest and str(search.scorer.program(search.closest))
    fields = {
        "progress": asdict(search.progress),
        "tokens": [word.text for word in search.scorer.words],
        "closest": str(search.best.program) if search.best else nearest,
        "authors": search.authors,
    }
    CHECKPOINT.write_arrays(folder / "checkpoint.npz", fields, agent.state())


def load(folder: Path) -> tuple[Progress, Checkpoint | None]:
    """A run that was killed before its first checkpoint starts from nothing."""
    path = folder / "checkpoint.npz"
    if not path.exists():
        return Progress(), None
    fields, arrays = CHECKPOINT.read_arrays(path)
    try:
        return Progress(**fields["progress"]), (fields, arrays)
    except (KeyError, TypeError) as error:
        raise FileError(f"{path} is damaged: {error}") from None


def table_of(checkpoint: Checkpoint | None) -> Sequence[Instruction]:
    """A run keeps the instructions that it began with, also if the table has grown since."""
    tokens = checkpoint[0].get("tokens") if checkpoint else None
    known = [row for row in TABLE if row.name in tokens] if isinstance(tokens, list) else []
    return known or [row for row in TABLE if row.from_scratch]


def _authors(fields: dict[str, Any], count: int) -> list[str]:
    authors = fields.get("authors")
    return list(map(str, authors)) if isinstance(authors, list) and len(authors) == count else []


def _restore_agent(folder: Path, checkpoint: Checkpoint, search: Search, agent: Agent) -> None:
    fields, arrays = checkpoint
    try:
        if fields["tokens"] != [word.text for word in search.scorer.words]:
            raise ValueError("it was made with other tokens")
        agent.restore(arrays)
        if fields["closest"] and search.progress.best_closeness < 1:
            program = search.scorer.language.parse(fields["closest"])
            if program.arch <= search.scorer.arch:
                code = encode(program, search.scorer.language.instructions)
                search.closest = search.scorer.candidate(*code)
    except (KeyError, ValueError, RuntimeError) as error:
        raise FileError(f"{folder / 'checkpoint.npz'} does not fit this run: {error}") from None


def restore(folder: Path, checkpoint: Checkpoint | None, search: Search, agent: Agent) -> None:
    """The best program is verified again, since the device or the reference may be another.

    It is the checkpoint's, and that in `best.sass`, which outlives a checkpoint that is lost.
    """
    progress, fields, texts = search.progress, checkpoint[0] if checkpoint else {}, []
    if checkpoint:
        _restore_agent(folder, checkpoint, search, agent)
    if progress.best_closeness == 1:
        texts, progress.best_closeness = [str(fields["closest"])], 0.0
    texts += [read_text(folder / "best.sass")] if (folder / "best.sass").exists() else []
    progress.found, earlier = [x for x in progress.found if not x["right"]], progress.found
    for text in dict.fromkeys(texts):
        try:
            program = Language().parse(text)
            if program.arch > search.scorer.arch:
                write_text(kept := folder / f"best_sm_{program.arch}.sass", text)
                search.notes.append(f"this card cannot run the earlier best, now {kept.name}")
                continue
            authors = _authors(fields, len(program)) * (text == fields.get("closest"))
            if isinstance(agent, Improver):
                right = agent.take_up(program, authors)
            elif candidate := search.read(program).trimmed().candidate(search.scorer):
                search.consider(candidate, authors)
                right = search.checker(candidate).verdict.right
            else:
                raise SassError("it is too long")
        except (SassError, ValueError):
            right = False
        if not right:
            write_text(folder / "refuted.sass", text)
            search.notes.append(
                "the run's earlier best is not right for this task, and is now refuted.sass"
            )
        elif text == texts[0]:
            progress.found = earlier
    if search.best is None:
        progress.seconds_to_solve = None
