"""The kernels that work along an array's last axis. An `add_` function only queues its launch."""

from typing import Any

from ...runtime import Device, DeviceArray
from ..launching import PTX_TYPES, Arguments, Launches, ceil_div, load_builtin, or_null

_SOFTMAX_THREADS = 128


def _types(source: DeviceArray, out: DeviceArray) -> dict[str, str]:
    return {"source": PTX_TYPES[source.dtype], "stored": PTX_TYPES[out.dtype]}


def add_finish(
    launches: Launches, parts: DeviceArray, out: DeviceArray, bias: DeviceArray | None, relu: bool
) -> None:
    """Sums [batch, part, ..., n] over its parts, adds the bias and applies ReLU."""
    device, (batch, count, *_, n) = out.device, parts.shape
    if not out.size:
        return
    biases = PTX_TYPES[parts.dtype if bias is None else bias.dtype]
    size = out.size // batch
    ways = 4 if count > 16 and not size % 8 else 1  # The shuffles need whole warps.
    values = {"biases": biases, "ways": ways, "loads": 1 if count == 1 else 4 if count < 8 else 16}
    kernel = load_builtin(device, "rows/finish", **values, **_types(parts, out))
    grid = min(ceil_div(size * ways, 256), 32 * device.multiprocessors), batch
    arguments = parts, out, or_null(bias), size, count, n, int(relu)
    launches.add(kernel, *arguments, grid=grid, block=256)


def add_softmax(launches: Launches, x: DeviceArray, out: DeviceArray) -> None:
    if not x.size:
        return
    n = x.shape[-1]
    lanes = 4 if n <= 32 else 32
    kernel = load_builtin(
        x.device, "rows/softmax", lanes=lanes, threads=_SOFTMAX_THREADS, **_types(x, out)
    )
    grid = ceil_div(x.size // n * lanes, _SOFTMAX_THREADS)
    launches.add(kernel, x, out, x.size // n, n, grid=grid, block=_SOFTMAX_THREADS)


def softmax(x: Any, device: str | Device | None = None, *, out: DeviceArray | None = None) -> Any:
    """Softmax over the last axis. Large values do not overflow, and minus infinity gets 0."""
    arguments, launches = Arguments(device, x, out), Launches()
    x = arguments.floats("x", x)
    if not x.ndim:
        raise ValueError("softmax needs an array with at least one axis")
    out = arguments.output(out, x.shape, x.dtype)
    add_softmax(launches, x, out)
    launches()
    return arguments.result(out)


def plus_bias(
    x: Any,
    bias: Any,
    device: str | Device | None = None,
    *,
    relu: bool = False,
    out: DeviceArray | None = None,
) -> Any:
    """x + bias, along the last axis and in the type of x."""
    arguments, launches = Arguments(device, x, bias, out), Launches()
    x, bias = arguments.floats("x", x), arguments.optional("the bias", bias)
    if bias is not None and (not x.ndim or bias.shape != x.shape[-1:]):
        raise ValueError(f"the bias has shape {bias.shape}, which does not end x's {x.shape}")
    out = arguments.output(out, x.shape, x.dtype)
    add_finish(launches, x.reshape(1, 1, *x.shape or (1,)), out, bias, relu)
    launches()
    return arguments.result(out)


def relu(x: Any, device: str | Device | None = None, *, out: DeviceArray | None = None) -> Any:
    """max(x, 0). A NaN stays one."""
    return plus_bias(x, None, device, relu=True, out=out)
