"""Makes a task of `file.cu:function` or `file.ptx:function`."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ....grammar.lowering import apply_kernel
from ....grammar.ptx import parse_ptx
from ....runtime import Device, open_device
from ..base import read_task_file
from ..inputs import constants_in
from ..signatures import places
from ..task import MAX_SOURCE_WORDS, Origin, Task
from ..types import TaskError
from .preprocessing import is_plain, whole_source
from .running import Runner

SOURCE = re.compile(
    r"(.+?\.(cu|cuh|h|hh|hpp|hxx|inl|ptx))(?::([^/\\]*))?", re.IGNORECASE | re.DOTALL
)
_FUNCTION = re.compile(r"[\w$:<>, -]{1,200}(\([\w$:<>, *&()\[\]-]{0,400}\))?", re.ASCII)


def file_of(name: str) -> Path:
    """The file in a path that may end in a function's name."""
    return Path(found[1] if (found := SOURCE.fullmatch(name)) else name)


class Source(NamedTuple):
    path: Path
    text: str
    function: str | None

    @classmethod
    def read(cls, name: str) -> "Source":
        found = SOURCE.fullmatch(name)
        assert found
        if found[3] and not _FUNCTION.fullmatch(found[3]):
            raise TaskError(f"{found[3][:60]!r} is not the name of a function")
        return cls(Path(found[1]), read_task_file(Path(found[1])), found[3] or None)

    @property
    def is_ptx(self) -> bool:
        return self.path.suffix.lower() == ".ptx"

    def compiled(
        self,
        include: Sequence[str],
        define: Sequence[str],
        types: Sequence[str],
        arch: int,
        after: str = "",
    ) -> Origin:
        """`after` is source that comes before the file's."""
        # Their parsers take a while to import, and most commands need neither.
        from .cuda import from_cuda
        from .ptx import from_ptx

        if self.is_ptx:
            return from_ptx(self.path, self.text, self.function, types)
        folders = [Path(x) for x in (self.path.parent, *include)]
        return from_cuda(self.path, self.text, self.function, folders, define, arch, after)


def source_task(
    name: str,
    include: Sequence[str] = (),
    define: Sequence[str] = (),
    types: Sequence[str] = (),
    device: str | Device = "auto",
) -> Task:
    source, device = Source.read(name), open_device(device)
    if (include or define) if source.is_ptx else types:
        raise TaskError("-I and -D go with a .cu file, and --types with a .ptx file")
    origin = source.compiled(include, define, types, device.arch)
    inputs, outputs = (
        [x.type for _, x in places(origin.signature, side)] for side in (True, False)
    )
    if not inputs:
        raise TaskError(f"{origin.function} takes no input")
    if not outputs:
        raise TaskError(f"{origin.function} gives no result, and writes none through a pointer")
    if max(len(inputs), len(outputs)) > MAX_SOURCE_WORDS:
        raise TaskError(
            f"{origin.function} reads {len(inputs)} words and writes {len(outputs)}, and the limit "
            f"is {MAX_SOURCE_WORDS} of each"
        )
    runner = Runner(origin.function, origin.body, device)
    folders = [source.path.parent] * is_plain(source.path.parent)
    constants = constants_in(parse_ptx(apply_kernel(origin.body)))
    return Task(
        functools.partial(runner.values, inputs, outputs),
        inputs,
        outputs,
        baseline=None if source.is_ptx else whole_source(source.text, define),
        name=source.function or origin.function,
        origin=origin._replace(
            run=runner.words, constants=constants, settings=((*map(str, folders), *include), define)
        ),
    )
