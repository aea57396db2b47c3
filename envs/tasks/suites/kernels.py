"""The built-in kernel tasks."""

import numpy as np

from ..kernel_task import KernelTask

_PRODUCT = {"A": "m k", "B": "k n"}
_SIZES = {"m": 96, "n": 80, "k": 64}

_TASKS = {
    "vector-add": (np.add, {"x": "n", "y": "n"}, {"z": "n"}, {"n": 100_000}, "z = x + y"),
    "saxpy": (
        lambda a, x, y: a * x + y,
        {"a": "", "x": "n", "y": "n"},
        {"z": "n"},
        {"n": 100_000},
        "z = a x + y",
    ),
    "transpose": (
        np.transpose,
        {"A": "m n"},
        {"T": "n m"},
        {"m": 192, "n": 160},
        "T[j, i] = A[i, j]",
    ),
    "row-sum": (
        lambda a: a.sum(1),
        {"A": "m k"},
        {"y": "m"},
        {"m": 256, "k": 96},
        "the sum of each row",
    ),
    "matvec": (np.matmul, {"A": "m k", "x": "k"}, {"y": "m"}, {"m": 256, "k": 96}, "y = A x"),
    "stencil-3": (
        lambda x: x[:-2] + x[1:-1] + x[2:],
        {"x": "n+2"},
        {"y": "n"},
        {"n": 100_000},
        "the sum of three neighbours",
    ),
    "matmul-4x4": (
        lambda a, b, c: a @ b + c,
        _PRODUCT | {"C": "m n"},
        {"D": "m n"},
        dict.fromkeys("mnk", 4),
        "D = A B + C, for 4 x 4 matrices",
    ),
    "matmul": (np.matmul, _PRODUCT, {"C": "m n"}, _SIZES, "C = A B"),
    "dense-relu": (
        lambda a, b, bias: np.maximum(a @ b + bias, 0),
        _PRODUCT | {"bias": "n"},
        {"Y": "m n"},
        _SIZES,
        "Y = relu(A B + bias)",
    ),
}
KERNELS = {
    name: KernelTask(
        reference,
        inputs,
        outputs,
        sizes,
        fixed=tuple("mnk") * (name == "matmul-4x4"),
        name=name,
        summary=summary,
    )
    for name, (reference, inputs, outputs, sizes, summary) in _TASKS.items()
}
