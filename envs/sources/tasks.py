"""Makes a task of `file.cu:function` or `file.ptx:function`."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from ...files import FileError, read_text
from ...runtime import Device, open_device
from ..task import Task
from ..types import TaskError
from .cuda import from_cuda
from .ptx import from_ptx
from .running import Runner

SOURCE = re.compile(r"(.+\.(cu|cuh|ptx))(?::(.*))?", re.IGNORECASE | re.DOTALL)


def source_task(
    name: str,
    include: Sequence[str] = (),
    define: Sequence[str] = (),
    types: Sequence[str] = (),
    device: str | Device = "auto",
) -> Task:
    found = SOURCE.fullmatch(name)
    assert found
    path, is_ptx, function = Path(found[1]), found[2].lower() == "ptx", found[3] or None
    if function and not re.fullmatch(r"[\w$:<>, -]{1,200}", function, re.ASCII):
        raise TaskError(f"{function[:60]!r} is not the name of a function")
    if (include or define) if is_ptx else types:
        raise TaskError("-I and -D go with a .cu file, and --types with a .ptx file")
    try:
        text = read_text(path)
    except FileError as error:
        raise TaskError(str(error)) from None
    device, baseline = open_device(device), None
    if is_ptx:
        origin, inputs, outputs = from_ptx(path, text, function, types)
    else:
        origin, inputs, outputs, baseline = from_cuda(
            path, text, function, [Path(x) for x in (path.parent, *include)], define, device
        )
    reference = functools.partial(
        Runner(origin.function, origin.body, device).values, inputs, outputs
    )
    return Task(reference, inputs, outputs, baseline=baseline, name=origin.function, origin=origin)
