"""Finds the code in a reply, and the comments that say how to launch it."""

import re
from typing import NamedTuple

from ...grammar.text import without_mark

MAX_REPLY_CHARACTERS, MAX_LAUNCHES, MAX_SCRATCH_ARRAYS = 1 << 20, 32, 32
_MAX_COMMENT_CHARACTERS = 2000
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})([^`]*)")
_COMMENT = re.compile(r"[ \t]*//[ \t]*(launch|scratch)[ \t]*:(.*)", re.IGNORECASE)
_LAUNCH = re.compile(r"([A-Za-z_$][\w$:]*(?: ?<[\w, <>-]+>)?) ?<<<(.+)>>> ?\((.*)\) ?;?", re.ASCII)
_SCRATCH = re.compile(r"([A-Za-z_][\w ]*) ([A-Za-z_]\w*) ?\[(.+)\] ?;?", re.ASCII)
LAUNCH_FORM = "// launch: name<<<grid, block, shared_bytes>>>(arguments)"
SCRATCH_FORM = "// scratch: float name[count]"


class AnswerError(ValueError):
    """The reply cannot be run. `line` counts from the first of its code."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(f"line {line}: {message}" if line else message)


class Launch(NamedTuple):
    kernel: str
    configuration: str  # what stands between <<< and >>>
    arguments: str
    line: int


class Scratch(NamedTuple):
    type: str
    name: str
    elements: str
    line: int


def code_of(reply: str) -> str:
    """The last fenced block, even if the reply breaks off in it. Without one, the whole text."""
    if len(reply) > MAX_REPLY_CHARACTERS:
        raise AnswerError(f"the reply is longer than {MAX_REPLY_CHARACTERS:,} characters")
    lines = re.split(r"\r\n|\r|\n", without_mark(reply).encode(errors="replace").decode())
    blocks, opening = list[list[str]](), ""
    for line in lines:
        fence = _FENCE.fullmatch(line)
        if not opening and fence:
            opening = fence[1]
            blocks.append([])
        elif opening and fence and fence[1].startswith(opening) and not fence[2].strip():
            opening = ""
        elif opening:
            blocks[-1].append(line)
    return "\n".join(next((x for x in reversed(blocks) if any(x)), [] if blocks else lines))


def has_launch_comment(code: str) -> bool:
    return any(map(_COMMENT.fullmatch, code.splitlines()))


def comments_of(code: str) -> tuple[list[Launch], list[Scratch]]:
    launches, scratch = [], []
    for number, line in enumerate(code.split("\n"), 1):
        if not (comment := _COMMENT.fullmatch(line)):
            continue
        if len(line) > _MAX_COMMENT_CHARACTERS:
            raise AnswerError(f"the comment is over {_MAX_COMMENT_CHARACTERS:,} characters", number)
        is_launch = comment[1].lower() == "launch"
        text = " ".join(comment[2].partition("//")[0].split())
        pattern, form = (_LAUNCH, LAUNCH_FORM) if is_launch else (_SCRATCH, SCRATCH_FORM)
        if not (found := pattern.fullmatch(text)):
            raise AnswerError(f"write this comment as `{form}`", number)
        if is_launch:
            launches.append(Launch(found[1], found[2], found[3], number))
        else:
            scratch.append(Scratch(found[1], found[2], found[3], number))
        if len(launches) > MAX_LAUNCHES or len(scratch) > MAX_SCRATCH_ARRAYS:
            raise AnswerError(
                f"an answer has at most {MAX_LAUNCHES} launches and {MAX_SCRATCH_ARRAYS} scratch "
                "arrays",
                number,
            )
    return launches, scratch
