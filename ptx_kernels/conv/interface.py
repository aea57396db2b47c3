"""`conv2d`, and the choice of its algorithm."""

from typing import Any

import numpy as np

from ...runtime import Device
from ..gemm.interface import NATIVE, result_dtype
from ..launching import Arguments, Launches
from ..maps import Ending, Maps
from .algorithms import GUESS, WORKSPACE, Choice, add_choice, check_able, known_name
from .geometry import Convolution, Geometry
from .guess import guess


def add_convolution(
    launches: Launches,
    conv: Convolution,
    algorithm: str | Choice = GUESS,
    workspace: int = WORKSPACE,
) -> Choice:
    """Returns what it took."""
    choice = algorithm if isinstance(algorithm, Choice) else Choice(known_name(algorithm))
    check_able(choice.name, conv.geometry, conv.precision, workspace)
    if conv.geometry.images:
        choice = guess(conv, workspace) if choice.name == GUESS else choice
        add_choice(launches, conv, choice, workspace)
    return choice


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    algorithm: str = GUESS,
    device: str | Device | None = None,
    *,
    precision: str | None = None,
    residual: Any = None,
    relu: bool = False,
    workspace: int = WORKSPACE,
    out: Any = None,
) -> Any:
    """As PyTorch's `conv2d`, followed by `+ residual` and a ReLU on request.

    `precision` is as in `matmul`, and `workspace` limits the scratch memory, in bytes.
    """
    arguments, launches = Arguments(device, x, weight, bias, residual, out), Launches()
    x, weight = arguments.floats("x", x), arguments.floats("the weight", weight)
    bias = arguments.optional("the bias", bias)
    residual = arguments.optional("the residual", residual)
    batched = x.reshape(1, *x.shape) if x.ndim == 3 else x
    geometry = Geometry.of(batched.shape, weight.shape, stride, padding, dilation, groups)
    given, shape = np.result_type(x.dtype, weight.dtype), geometry.result_shape
    precision = NATIVE[given] if precision is None else precision
    if residual is not None and residual.shape != shape[-x.ndim :]:
        raise ValueError(f"the residual has shape {residual.shape}, and not {shape[-x.ndim :]}")
    out = arguments.output(
        out, shape[-x.ndim :], result_dtype(precision, given), (x, weight, bias, residual)
    )
    ending = Ending(None, bias, None if residual is None else Maps(residual.reshape(shape)), relu)
    arrays = Maps(batched), Maps(weight), Maps(out.reshape(shape))
    add_convolution(
        launches, Convolution(geometry, *arrays, precision, ending), algorithm, workspace
    )
    launches()
    return arguments.result(out)
