"""A task as plain data, which another process can load."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...runtime import Device
from .base import BaseTask
from .examples import with_examples
from .kernel_task import KernelTask
from .loading import TaskLike, find_any_task, find_task
from .sources.importing import SOURCE
from .suites.functions import FUNCTIONS

_FOR_ELEMENTWISE = ("ban", "include", "define", "types")


@dataclass(frozen=True)
class TaskSpec:
    """A name or a path, with the options of `find_task`, or those of a kernel task."""

    name: str
    ranges: Sequence[tuple[float, float]] = ()
    atol: float | None = None
    rtol: float | None = None
    ban: Sequence[str] = ()
    include: Sequence[str] = ()
    define: Sequence[str] = ()
    types: Sequence[str] = ()
    sizes: str | None = None
    """of a kernel task's dimensions, as in `2048` or `m=512,k=64`"""
    examples: str | None = None
    """the path of a kernel task's matrices"""

    @property
    def is_source(self) -> bool:
        """Whether it names a function in CUDA or PTX, which needs a device to run on."""
        return bool(SOURCE.fullmatch(self.name)) or self.name in FUNCTIONS

    def load(self, device: str | Device = "auto") -> BaseTask:
        return with_options(find_any_task(self.name), self, device)


@functools.singledispatch
def with_options(task: TaskLike | BaseTask, spec: TaskSpec, device: str | Device) -> BaseTask:
    """The task as the options change it. Each kind but the elementwise one registers its own."""
    if spec.sizes or spec.examples:
        find_task(task, device="cpu")  # An unknown name is the better error.
        raise ValueError("--sizes and --examples go with a kernel task")
    options = {name: getattr(spec, name) for name in ("ranges", *_FOR_ELEMENTWISE)}
    return find_task(task, atol=spec.atol, rtol=spec.rtol, device=device, **options)


@with_options.register
def _kernel_with_options(task: KernelTask, spec: TaskSpec, _: str | Device) -> KernelTask:
    if any(getattr(spec, name) for name in _FOR_ELEMENTWISE):
        raise ValueError("--ban, -I, -D and --types do not go with a kernel task")
    if len(spec.ranges) not in (0, 1, len(task.inputs)):
        raise ValueError(f"give --range once, or once for each of {', '.join(task.inputs)}")
    if spec.sizes and spec.examples:
        raise ValueError("--examples sets the sizes, so give it or --sizes")
    sizes, free = dict(task.sizes), [name for name in task.sizes if name not in task.fixed]
    for word in re.split(r"[\s,]+", spec.sizes.strip()) if spec.sizes else ():
        found = re.fullmatch(r"(?:(\w+)=)?(\d{1,10})", word)
        if not found or not free or found[1] not in (None, *free):
            raise ValueError(
                f"--sizes takes N or NAME=N, for {', '.join(free) or 'no dimension'} here"
            )
        sizes |= dict.fromkeys([found[1]] if found[1] else free, int(found[2]))
    limits = {x: getattr(spec, x) for x in ("atol", "rtol") if getattr(spec, x) is not None}
    ranges = dict(zip(task.inputs, itertools.cycle(spec.ranges))) or task.ranges
    task = dataclasses.replace(task, sizes=sizes, ranges=ranges, **limits)
    return with_examples(task, spec.examples) if spec.examples else task
