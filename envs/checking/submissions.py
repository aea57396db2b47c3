"""Checks a file that a user hands in as the answer to a task, of any kind."""

import functools
from typing import Any, NamedTuple

from ...files import announced
from ...runtime import Device
from ..tasks.sources.importing import SOURCE, file_of
from .candidates import check_function
from .verdict import Verdict
from .verifier import Verifier


class Submission(NamedTuple):
    name: str  # a path, or file.cu:function
    text: str
    device: str | Device
    time_limit: float
    proof_seconds: float
    exhaustive: bool

    @property
    def language(self) -> str | None:
        return {".ptx": "ptx", ".sass": "sass"}.get(file_of(self.name).suffix.lower())

    @property
    def is_function(self) -> bool:
        source = SOURCE.fullmatch(self.name)
        return bool(source and (source[3] or self.language != "ptx"))

    @property
    def names_a_function(self) -> bool:
        return bool((source := SOURCE.fullmatch(self.name)) and source[3])


@functools.singledispatch
def check_submission(task: Any, given: Submission) -> tuple[Verdict, list[str]]:
    """The verdict, and notes for the user. Each kind but the elementwise one registers its own."""
    notes: list[str] = list(task.origin.notes if task.origin else ())
    with (
        Verifier(task, given.device, None, given.time_limit, given.proof_seconds) as verifier,
        announced("checking, which may take twice --proof-seconds", after=8),
    ):
        if given.is_function:
            verdict, more = check_function(verifier, given.name, given.exhaustive)
            return verdict, list(dict.fromkeys([*notes, *more]))
        options: dict[str, Any] = {"written_in": given.language, "exhaustive": given.exhaustive}
        return verifier.check(given.text, **options), notes
