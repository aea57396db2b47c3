"""The arguments that name a task and change it, for `train`, `check` and `sweep`."""

import argparse
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..envs.tasks.base import BaseTask
    from ..runtime import Device


def add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "task",
        metavar="TASK",
        help="a built-in task's name, a Python file, file.cu:function or file.ptx:function",
    )
    add_task_options(parser)


def add_task_options(parser: argparse.ArgumentParser) -> None:
    # Without this, argparse takes a range such as -8:8 for an option.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)")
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
    group.add_argument("--sizes", metavar="NAME=N,...", help="of a kernel task's dimensions")
    group.add_argument("--examples", metavar="FILE", help="a kernel task's matrices: .npz or text")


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


def task_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of `TaskSpec`, but for its name."""
    plain = ("atol", "rtol", "include", "define", "sizes", "examples")
    options = {name: getattr(arguments, name) for name in plain}
    options |= {name: _split(getattr(arguments, name)) for name in ("ban", "types")}
    return options | {"ranges": _ranges([x for words in arguments.range for x in words])}


def task_and_device(arguments: argparse.Namespace) -> "tuple[BaseTask, Device | str]":
    """The device is open only if the task needed it, so that a bad name is refused at once."""
    from ..envs.tasks.spec import TaskSpec
    from ..files import announced
    from ..runtime import open_device

    spec, device = TaskSpec(arguments.task, **task_options(arguments)), arguments.device
    device = open_device(device) if spec.is_source else device
    with announced(
        f"compiling {spec.name}, and finding what it reads and writes", spec.is_source, 5
    ):
        return spec.load(device), device
