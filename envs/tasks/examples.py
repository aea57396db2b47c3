"""Takes a task's sizes, and a case to check, from a user's matrices."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from ...files import FileError, read_matrices, read_npz
from .kernel_task import KernelTask
from .suites.kernels import KERNELS

_ROUNDED = 1e-3  # People write results with few digits.

Found = list[tuple[str, np.ndarray]]  # each matrix with where it stands


def _from_archive(path: Path, task: KernelTask) -> Found:
    arrays = {name.upper(): x for name, x in read_npz(path)[0].items()}
    names = [name.upper() for name in task.shapes.arrays]
    order = names if set(names) == set(arrays) else sorted(arrays)
    return [(f"array {name}", arrays[name]) for name in order]


def with_examples(task: KernelTask, path: str | os.PathLike[str]) -> KernelTask:
    """The file has the inputs, then the outputs. For `matmul`, four matrices mean D = A·B + C."""
    path = Path(path)
    found = _from_archive(path, task) if path.suffix.lower() == ".npz" else read_matrices(path)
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
        are_finite = x.dtype.kind in "biuf" and (abs(x) < 3e38).all()
        if x.ndim != len(axes) or not x.size or not are_finite:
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
    places = [where for where, _ in found[len(inputs) :]]
    outputs, results = values[len(inputs) :], task.expected(inputs, task.sizes)
    for name, where, given, expected in zip(task.outputs, places, outputs, results, strict=True):
        is_near = abs(given - expected) <= _ROUNDED * abs(expected).max()
        wrong = np.argwhere(np.atleast_1d(~is_near))
        if len(wrong):
            place = tuple(wrong[0].tolist())[: given.ndim]
            raise FileError(
                f"{path}, {where}: {name}{list(place)} is {given[place]:g}, "
                f"but {task.summary or 'the reference'} gives {expected[place]:g}"
            )
    return task
