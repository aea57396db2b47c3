"""Activation functions on float32 with |x| <= 8. Each baseline is the plain formula in CUDA."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..task import Task
from ..types import F32

_erf = np.vectorize(math.erf, otypes=[float])


def _task(
    name: str,
    summary: str,
    reference: Callable[[np.ndarray], np.ndarray],
    formula: str,
    **options: Any,
) -> Task:
    baseline = f"__device__ float plain(float x) {{ return {formula}; }}"
    options = options or {"atol": 1e-3}
    return Task(
        reference, [F32(-8, 8)], [F32()], baseline=baseline, name=name, summary=summary, **options
    )


TASKS = (
    _task("sigmoid", "1 / (1 + exp(-x))",
          lambda x: 1 / (1 + np.exp(-x)), "1.0f / (1.0f + expf(-x))"),
    _task("silu", "x * sigmoid(x)", lambda x: x / (1 + np.exp(-x)), "x / (1.0f + expf(-x))"),
    _task("gelu", "x times the normal distribution function",
          lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
          "0.5f * x * (1.0f + erff(x * 0.70710678f))"),
    _task("softplus", "ln(1 + exp(x))", lambda x: np.logaddexp(0, x), "logf(1.0f + expf(x))"),
    _task("elu", "x if x > 0, else exp(x) - 1",
          lambda x: np.where(x > 0, x, np.expm1(x)), "x > 0.0f ? x : expf(x) - 1.0f"),
    _task("mish", "x * tanh(softplus(x))",
          lambda x: x * np.tanh(np.logaddexp(0, x)), "x * tanhf(logf(1.0f + expf(x)))"),
    _task("erf", "the error function", _erf, "erff(x)"),
    _task("exp2-without-sfu", "2 ** x to a relative 2e-4, without the special-function unit",
          np.exp2, "exp2f(x)", rtol=2e-4, banned=("MUFU", "div")),
)  # fmt: skip
