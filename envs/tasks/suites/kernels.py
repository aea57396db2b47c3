"""The built-in kernel tasks."""

from typing import Any

import numpy as np

from ..kernel_task import KernelTask

_PRODUCT, _LONG = {"A": "m k", "B": "k n"}, {"n": 100_000}
_SIZES, _ROWS = {"m": 96, "n": 80, "k": 64}, {"m": 256, "k": 96}


def _task(name: str, summary: str, *definition: Any) -> KernelTask:
    return KernelTask(*definition, name=name, summary=summary)


_TASKS = (
    _task("vector-add", "z = x + y", np.add, {"x": "n", "y": "n"}, {"z": "n"}, _LONG),
    _task("saxpy", "z = a x + y",
          lambda a, x, y: a * x + y, {"a": "", "x": "n", "y": "n"}, {"z": "n"}, _LONG),
    _task("transpose", "T[j, i] = A[i, j]",
          np.transpose, {"A": "m n"}, {"T": "n m"}, {"m": 192, "n": 160}),
    _task("row-sum", "the sum of each row", lambda a: a.sum(1), {"A": "m k"}, {"y": "m"}, _ROWS),
    _task("matvec", "y = A x", np.matmul, {"A": "m k", "x": "k"}, {"y": "m"}, _ROWS),
    _task("stencil-3", "the sum of three neighbours",
          lambda x: x[:-2] + x[1:-1] + x[2:], {"x": "n+2"}, {"y": "n"}, _LONG),
    _task("matmul-4x4", "D = A B + C, for 4 x 4 matrices", lambda a, b, c: a @ b + c,
          _PRODUCT | {"C": "m n"}, {"D": "m n"}, dict.fromkeys("mnk", 4), tuple("mnk")),
    _task("matmul", "C = A B", np.matmul, _PRODUCT, {"C": "m n"}, _SIZES),
    _task("dense-relu", "Y = relu(A B + bias)", lambda a, b, bias: np.maximum(a @ b + bias, 0),
          _PRODUCT | {"bias": "n"}, {"Y": "m n"}, _SIZES),
)  # fmt: skip
KERNELS = {task.name: task for task in _TASKS}
