"""Takes a task's sizes, and a case to check, from a user's matrices."""

import dataclasses
import os
import re
from pathlib import Path

import numpy as np

from ...files import FileError, read_npz, read_text
from .suite import KERNELS
from .task import KernelTask

_ROUNDED = 1e-3  # People write results with few digits.
# A comment, a fence or Excel's hint, but not an error in a cell, such as #DIV/0!
_ASIDE = re.compile(r"#(?![A-Z/0]+[!?]|N/A)|^\s*```|^sep=")

Found = list[tuple[str, np.ndarray]]  # each matrix with where it stands


def _cells(line: str) -> list[str]:
    line = line.replace('"', "").replace("\N{MINUS SIGN}", "-").rstrip(" \t,;").strip()
    if ";" in line:  # A spreadsheet that separates with these may have decimal commas.
        line = re.sub(r"(?<![^;])( *[-+]?\d+),(?=\d+ *(;|$))", r"\1.", line)
    return re.split(r"\s*[,;]\s*|\s+", line)


def _from_text(path: Path) -> Found:
    blocks: list[list[tuple[int, list[float]]]] = [[]]
    for number, line in enumerate(read_text(path).split("\n"), 1):
        cells = _cells(_ASIDE.split(line)[0])
        if cells == [""]:
            blocks += [[]] * (bool(blocks[-1]) and not _ASIDE.search(line))
            continue
        for cell in cells:
            if not re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", cell, re.ASCII):
                raise FileError(f"{path}, line {number}: {cell[:30]!r} is not a number")
        if blocks[-1] and len(cells) != (width := len(blocks[-1][0][1])):
            raise FileError(
                f"{path}, line {number}: {len(cells)} values, where the rows above have {width}"
            )
        blocks[-1].append((number, list(map(float, cells))))
    return [(f"line {rows[0][0]}", np.array([row for _, row in rows])) for rows in blocks if rows]


def _from_archive(path: Path, task: KernelTask) -> Found:
    arrays = {name.upper(): x for name, x in read_npz(path)[0].items()}
    names = [name.upper() for name in task.shapes.arrays]
    order = names if set(names) == set(arrays) else sorted(arrays)
    return [(f"array {name}", arrays[name]) for name in order]


def with_examples(task: KernelTask, path: str | os.PathLike[str]) -> KernelTask:
    """The file has the inputs, then the outputs. For `matmul`, four matrices mean D = A·B + C."""
    path = Path(path)
    found = _from_archive(path, task) if path.suffix.lower() == ".npz" else _from_text(path)
    if task.shapes == KERNELS["matmul"].shapes and task.reference is np.matmul and len(found) == 4:
        task = dataclasses.replace(
            KERNELS["matmul-4x4"], fixed=(), name=task.name, summary="D = A B + C"
        )
    arrays = task.shapes.arrays
    if len(found) != len(arrays):
        last = f", the last at {found[-1][0]}" if found else ""
        raise FileError(
            f"{path} has {len(found)} matrices{last}; {task.name} takes {', '.join(arrays)}"
        )
    sizes, values = {name: task.sizes[name] for name in task.fixed}, []
    for (name, axes), (where, x) in zip(arrays.items(), found, strict=True):
        x = x.squeeze() if x.ndim > len(axes) else x
        x = x.reshape(1) if not x.ndim and len(axes) == 1 else x
        if (
            x.ndim != len(axes)
            or not x.size
            or x.dtype.kind not in "biuf"
            or not (abs(x) < 3e38).all()
        ):
            raise FileError(f"{path}, {where}: {name} must have {len(axes)} axes of finite numbers")
        for axis, size in zip(axes, x.shape, strict=True):
            if len((rest := axis.given(sizes)).terms) == 1 and size > rest.constant:
                sizes[rest.terms[0][0]] = size - rest.constant
        if x.shape != (wanted := task.shape(name, {**task.sizes, **sizes})):
            hint = "; a blank line ends a matrix" * where.startswith("line")
            raise FileError(
                f"{path}, {where}: {name} has shape {x.shape}, and must have {wanted}{hint}"
            )
        values.append(x.astype(np.float32))
    inputs = values[: len(task.inputs)]
    task = dataclasses.replace(task, sizes={**task.sizes, **sizes}, examples=[inputs])
    for name, (where, _), given, expected in zip(
        task.outputs,
        found[len(inputs) :],
        values[len(inputs) :],
        task.expected(inputs, task.sizes),
        strict=True,
    ):
        wrong = np.argwhere(
            np.atleast_1d(~(abs(given - expected) <= _ROUNDED * abs(expected).max()))
        )
        if len(wrong):
            place = tuple(wrong[0].tolist())[: given.ndim]
            raise FileError(
                f"{path}, {where}: {name}{list(place)} is {given[place]:g}, "
                f"but {task.summary or 'the reference'} gives {expected[place]:g}"
            )
    return task
