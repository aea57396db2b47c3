"""The arguments that name a task and change it, for `train` and `check`."""

import argparse
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..envs import Task
    from ..runtime import Device


def add_task(parser: argparse.ArgumentParser) -> None:
    # Without this, argparse takes a range such as -8:8 for an option.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)")
    parser.add_argument(
        "task",
        metavar="TASK",
        help="a built-in task's name, a Python file, file.cu:function or file.ptx:function",
    )
    group = parser.add_argument_group("the task")

    def add_list(flag: str, metavar: str, help: str, **more: str) -> None:
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=help, **more)  # pyright: ignore[reportArgumentType]

    add_list("--range", "LOW:HIGH", "of all inputs, or repeat it for each", nargs="+")
    group.add_argument("--atol", type=float, help="the absolute error that a float may have")
    group.add_argument("--rtol", type=float, help="the relative error that it may have on top")
    add_list("--ban", "OPCODES", "such as MUFU,IMAD.HI or cvt")
    add_list("-I", "DIR", "where nvcc looks for headers", dest="include")
    add_list("-D", "NAME[=VALUE]", "a macro for nvcc", dest="define")
    add_list("--types", "TYPES", "of a .ptx function's inputs and then outputs, as in u32,f16x2")


def _number(text: str) -> float:
    return (
        int(text, 0) if re.fullmatch(r"[-+]?(0x[\da-f]+|0|[1-9]\d*)", text, re.I) else float(text)
    )


def _ranges(words: list[str]) -> list[tuple[float, float]]:
    text = " ".join(words)
    try:
        ends = [_number(x) for x in re.split(r"\.\.|[\s:,]+", text)] if words else []
        return list(zip(ends[::2], ends[1::2], strict=True))
    except ValueError:
        raise ValueError(f"--range takes LOW:HIGH, as in -8:8, not {text!r}") from None


def _split(lists: list[str]) -> list[str]:
    return [name for text in lists for name in re.split(r"[\s,]+", text.strip())]


def task_and_device(arguments: argparse.Namespace) -> "tuple[Task, Device | str]":
    """The device is open only if the task needed it, so that a bad name is refused at once."""
    from ..envs import find_task
    from ..envs.sources.tasks import SOURCE
    from ..runtime import open_device

    ranges, device = _ranges([x for words in arguments.range for x in words]), arguments.device
    device = open_device(device) if SOURCE.fullmatch(arguments.task) else device
    options = {name: getattr(arguments, name) for name in ("atol", "rtol", "include", "define")}
    options |= {name: _split(getattr(arguments, name)) for name in ("ban", "types")}
    return find_task(arguments.task, ranges=ranges, device=device, **options), device
