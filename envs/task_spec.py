"""A task as plain data, which another process can load."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..runtime import Device
from .kernels import KernelTask, with_examples
from .loading import find_any_task, find_task
from .sources.tasks import SOURCE
from .suites.functions import FUNCTIONS
from .task import Task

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

    def load(self, device: str | Device = "auto") -> Task | KernelTask:
        if isinstance(task := find_any_task(self.name), KernelTask):
            return self._changed(task)
        if self.sizes or self.examples:
            find_task(task, device="cpu")  # An unknown name is the better error.
            raise ValueError("--sizes and --examples go with a kernel task")
        options = {name: getattr(self, name) for name in ("ranges", *_FOR_ELEMENTWISE)}
        return find_task(task, atol=self.atol, rtol=self.rtol, device=device, **options)

    def _changed(self, task: KernelTask) -> KernelTask:
        if any(getattr(self, name) for name in _FOR_ELEMENTWISE):
            raise ValueError("--ban, -I, -D and --types do not go with a kernel task")
        if len(self.ranges) not in (0, 1, len(task.inputs)):
            raise ValueError(f"give --range once, or once for each of {', '.join(task.inputs)}")
        if self.sizes and self.examples:
            raise ValueError("--examples sets the sizes, so give it or --sizes")
        sizes, free = dict(task.sizes), [name for name in task.sizes if name not in task.fixed]
        for word in re.split(r"[\s,]+", self.sizes.strip()) if self.sizes else ():
            found = re.fullmatch(r"(?:(\w+)=)?(\d{1,10})", word)
            if not found or not free or found[1] not in (None, *free):
                raise ValueError(
                    f"--sizes takes N or NAME=N, for {', '.join(free) or 'no dimension'} here"
                )
            sizes |= dict.fromkeys([found[1]] if found[1] else free, int(found[2]))
        limits = {x: getattr(self, x) for x in ("atol", "rtol") if getattr(self, x) is not None}
        ranges = dict(zip(task.inputs, itertools.cycle(self.ranges))) or task.ranges
        task = dataclasses.replace(task, sizes=sizes, ranges=ranges, **limits)
        return with_examples(task, self.examples) if self.examples else task
