"""The arguments that name a task and change it, for `train` and `check`."""

import argparse
import dataclasses
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..envs import KernelTask, Task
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


def _changed_kernel_task(task: "KernelTask", arguments: argparse.Namespace) -> "KernelTask":
    from ..envs.kernels import with_examples

    if any(getattr(arguments, name) for name in ("range", "ban", "include", "define", "types")):
        raise ValueError("--range, --ban, -I, -D and --types do not go with a kernel task")
    if arguments.sizes and arguments.examples:
        raise ValueError("--examples sets the sizes, so give it or --sizes")
    sizes, free = dict(task.sizes), [name for name in task.sizes if name not in task.fixed]
    for word in _split([arguments.sizes] if arguments.sizes else []):
        found = re.fullmatch(r"(?:(\w+)=)?(\d{1,10})", word)
        if not found or not free or found[1] not in (None, *free):
            raise ValueError(
                f"--sizes takes N or NAME=N, for {', '.join(free) or 'no dimension'} here"
            )
        sizes |= dict.fromkeys([found[1]] if found[1] else free, int(found[2]))
    limits = {
        x: getattr(arguments, x) for x in ("atol", "rtol") if getattr(arguments, x) is not None
    }
    task = dataclasses.replace(task, sizes=sizes, **limits)
    return with_examples(task, arguments.examples) if arguments.examples else task


def task_and_device(arguments: argparse.Namespace) -> "tuple[Task | KernelTask, Device | str]":
    """The device is open only if the task needed it, so that a bad name is refused at once."""
    from ..envs import KernelTask, find_task
    from ..envs.loading import find_any_task
    from ..envs.sources.tasks import SOURCE
    from ..runtime import open_device

    if isinstance(task := find_any_task(arguments.task), KernelTask):
        return _changed_kernel_task(task, arguments), arguments.device
    if arguments.sizes or arguments.examples:
        find_task(task, device="cpu")  # An unknown name is the better error.
        raise ValueError("--sizes and --examples go with a kernel task")
    ranges, device = _ranges([x for words in arguments.range for x in words]), arguments.device
    device = open_device(device) if SOURCE.fullmatch(arguments.task) else device
    options = {name: getattr(arguments, name) for name in ("atol", "rtol", "include", "define")}
    options |= {name: _split(getattr(arguments, name)) for name in ("ban", "types")}
    return find_task(task, ranges=ranges, device=device, **options), device
