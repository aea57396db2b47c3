"""Loads a KernelBench file as it stands, and finds smaller sizes at which it still works."""

import functools
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...runtime.comparison import LARGEST
from ..tasks.base import BaseTask, read_task_file
from ..tasks.kernel_task import KernelTask, Sizes
from ..tasks.loading import TaskLike, find_kernel_task
from ..tasks.types import TaskError
from .problem import Problem
from .shrinking import LARGE, SMALL, Measure, Work, made_odd, shrunk, with_one_long

if TYPE_CHECKING:
    from .model import Model

RTOL = 1e-4  # KernelBench's own, for float32
_MOST = Work(1 << 21, 1 << 27)  # of a problem that cannot shrink as far as we would like
_STRUCTURAL = re.compile("kernel|stride|pad|dilat|pool")  # An answer may have these built in.
_LEAST_FREE = 8


def is_problem_file(task: object) -> bool:
    if not (isinstance(task, str | os.PathLike) and os.fspath(task).endswith(".py")):
        return False
    return bool(re.search(r"(?m)^def get_init_inputs\b", read_task_file(Path(task))))


def find_kernel_problem(task: TaskLike | BaseTask) -> KernelTask:
    return load_problem(str(task)) if is_problem_file(task) else find_kernel_task(task)


def load_problem(path: str | os.PathLike[str]) -> Problem:
    """Loads a file with `Model`, `get_inputs` and `get_init_inputs`, or raises `TaskError`."""
    return problem_from(read_task_file(Path(path)), Path(path).stem)


@functools.lru_cache(maxsize=512)
def problem_from(text: str, name: str) -> Problem:
    from .model import Model

    try:
        with warnings.catch_warnings(action="ignore"):
            return _checked(_problem(Model(text, name), name))
    except TaskError as error:
        raise TaskError(f"{name}: {error}") from None
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise TaskError(f"{name} fails in PyTorch: {type(error).__name__}: {cause}") from error


def _measure(model: "Model") -> Measure:
    def measure(sizes: Sizes) -> Work | None:
        try:
            layout = model.layout(sizes)
        except Exception:
            return None
        counts = [int(np.prod(x.shape)) for x in (*layout.inputs, *layout.outputs)]
        return Work(sum(counts), layout.products) if all(counts) else None

    return measure


def _free_sizes(model: "Model", measure: Measure) -> list[str]:
    """Those that set the arrays' shapes, or the groups that divide them."""
    own = model.sizes
    names = [x for x in own if own[x] >= _LEAST_FREE and not _STRUCTURAL.search(x) or "batch" in x]
    return [x for x in names if "group" in x or measure({**own, x: 2 * own[x]}) != measure(own)]


def _problem(model: "Model", name: str) -> Problem:
    own, layout, measure = model.sizes, model.layout(model.sizes), _measure(model)
    free = _free_sizes(model, measure)
    large = shrunk(own, own, free, measure, LARGE)
    small = made_odd(shrunk(own, large, free, measure, SMALL), free, measure)
    if not all((work := measure(x)) and work.fits(_MOST) for x in (small, large)):
        raise TaskError("it does not shrink enough: give its sizes names, as in `batch_size = 128`")
    if small == large:  # It was small and odd to begin with.
        large = next((x for y in free if measure(x := {**large, y: 2 * large[y]})), large)
    if small == large or not any(small[x] % 2 for x in free):
        raise TaskError(
            "none of its sizes can be changed to an odd one: give them names, as in `batch_size "
            "= 128`"
        )
    chosen = [own, small, *with_one_long(own, small, free, measure), large]
    varying = [x for x in own if len({sizes[x] for sizes in chosen}) > 1]
    all_sizes = [{x: sizes[x] for x in varying} for sizes in chosen]
    layouts, axes, dtypes = list(map(model.layout, all_sizes)), {}, {}
    for arrays in zip(*((*x.inputs, *x.outputs) for x in layouts), strict=True):
        array = arrays[0].name
        while array in axes or array in own or not array[0].isalpha():
            array = f"{array}_array" if array[0].isalpha() else f"layer_{array}"
        lengths = zip(*(x.shape for x in arrays), strict=True)
        axes[array] = " ".join(
            _axis_name(f"{array}_{n}", x, all_sizes) for n, x in enumerate(lengths)
        )
        dtypes[array] = arrays[0].dtype
    items, count = list(axes.items()), len(layout.inputs)
    return Problem(
        functools.partial(model.on_arrays, own),
        dict(items[:count]),
        dict(items[count:]),
        all_sizes[0],
        rtol=RTOL,
        name=name,
        model=model,
        smaller=all_sizes[1:],
        dtypes=dtypes,
    )


def _axis_name(fresh: str, lengths: Sequence[int], all_sizes: list[dict[str, int]]) -> str:
    """The size that has these lengths. If none has, as after a convolution, it is added."""
    if len(set(lengths)) == 1:
        return str(lengths[0])
    for name in all_sizes[0]:
        if tuple(x[name] for x in all_sizes) == lengths:
            return name
    for sizes, length in zip(all_sizes, lengths, strict=True):
        sizes[fresh] = length
    return fresh


def _checked(problem: Problem) -> Problem:
    """Refuses a problem that no answer could match, or that a constant would."""
    from .model import Model

    if narrow := [x for x in problem.outputs if problem.dtype(x).itemsize < 4]:
        raise TaskError(
            f"its output {narrow[0]} is {problem.dtype(narrow[0])}, and must have 32 or 64 bits"
        )
    sizes, rng = problem.smaller[0], np.random.default_rng(0)
    for candidate in (problem, replace(problem, is_positive=True)):
        cases = [candidate.draw(rng, sizes) for _ in range(3)]
        results = [candidate.expected(x, sizes) for x in cases]
        if all((abs(x) <= LARGEST).all() for result in results for x in result):
            break
    else:
        raise TaskError("its results are not finite on random inputs")
    again = Model(problem.model.text, problem.name).on_arrays(
        sizes, *(x.astype(float) for x in cases[0])
    )
    if not all(map(np.allclose, again, results[0])):
        raise TaskError("its results are random, or depend on values that are not parameters")
    pairs = (pair for result in results[1:] for pair in zip(result, results[0], strict=True))
    if all(np.allclose(x, y, RTOL, 1e-12) for x, y in pairs):
        raise TaskError("its results are the same for all inputs, so a constant would be right")
    return candidate
