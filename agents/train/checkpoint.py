"""Saves a search and its agent, and brings them back. Nothing is pickled."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ...files import FileError
from ...grammar import TABLE, Instruction
from ...grammar.code import encode
from ..search import Agent, Progress, Search
from .folder import CHECKPOINT

Checkpoint = tuple[dict[str, Any], dict[str, np.ndarray]]


def save(folder: Path, search: Search, agent: Agent) -> None:
    fields = {
        "progress": asdict(search.progress),
        "tokens": [word.text for word in search.scorer.words],
        "closest": search.closest and str(search.scorer.program(search.closest)),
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
    return known or TABLE


def _authors(fields: dict[str, Any], count: int) -> list[str]:
    authors = fields.get("authors")
    return list(map(str, authors)) if isinstance(authors, list) and len(authors) == count else []


def restore(folder: Path, checkpoint: Checkpoint, search: Search, agent: Agent) -> None:
    (fields, arrays), scorer = checkpoint, search.scorer
    try:
        if fields["tokens"] != [word.text for word in scorer.words]:
            raise ValueError("it was made with other tokens")
        agent.restore(arrays)
        program = fields["closest"] and scorer.language.parse(fields["closest"])
    except (KeyError, ValueError, RuntimeError) as error:
        raise FileError(f"{folder / 'checkpoint.npz'} does not fit this run: {error}") from None
    if program:
        candidate = scorer.candidate(*encode(program, scorer.language.instructions))
        if search.progress.best_closeness < 1:
            search.closest = candidate
        else:  # It is verified again, since this may be another device.
            search.progress.best_closeness = 0.0
            search.consider(candidate, _authors(fields, len(candidate.code)))
    if search.best is None:
        search.progress.seconds_to_solve = None
