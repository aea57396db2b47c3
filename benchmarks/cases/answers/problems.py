"""The problems that the estimate of speed is fitted to, and those that it is scored on."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    forward: str  # in PyTorch
    inputs: dict[str, str]  # their shapes
    sizes: dict[str, int]
    families: dict[str, dict[str, Any]]  # templates, and the C++ that goes into each


_X, _XY = {"x": "m, n"}, {"x": "m, n", "y": "m, n"}
_IMAGES = "batch, channels, height, width"
_SUM, _MAX = "a + b", "max(a, b)"


def _map(forward: str, value: str, m: int, n: int, inputs: dict[str, str] = _X) -> Case:
    fields = {"body": f"real v = {value};", "rows": "m", "columns": "n"}
    vectors = {"vectors": fields} if set(inputs.values()) == {"m, n"} else {}
    return Case(forward, inputs, {"m": m, "n": n}, {"pointwise": fields, **vectors})


def _rows(
    forward: str, result: str, m: int, n: int, *passes: tuple[str, ...], inputs: dict[str, str] = _X
) -> Case:
    """A pass has a name, a first value, a term, and how two values combine."""
    return Case(forward, inputs, {"m": m, "n": n}, {"rows": {"passes": passes, "result": result}})


def _of(
    family: str, forward: str, m: int, n: int, inputs: dict[str, str] = _X, **fields: str
) -> Case:
    return Case(forward, inputs, {"m": m, "n": n}, {family: fields})


def _transpose(forward: str, term: str, m: int, n: int, inputs: dict[str, str] = _X) -> Case:
    direct = {"body": f"at = (size_t)j * n + i; real v = {term};", "rows": "n", "columns": "m"}
    return Case(
        forward, inputs, {"m": m, "n": n}, {"transpose": {"term": term}, "pointwise-few": direct}
    )


def _matmul(
    forward: str, m: int, n: int, k: int, x: str = "m, k", w: str = "k, n", epilogue: str = "v"
) -> Case:
    left = "x[i * k + p]" if x == "m, k" else "x[p * m + i]"
    right = "w[p * n + j]" if w == "k, n" else "w[j * k + p]"
    inputs = {"x": x, "w": w} | ({"bias": "n"} if "bias" in epilogue else {})
    body = f"real v = 0; for (int p = 0; p < k; p++) v += {left} * {right}; v = {epilogue};"
    families = {
        "matmul": {"left": left, "right": right, "epilogue": epilogue},
        "pointwise-few": {"body": body, "rows": "m", "columns": "n"},
    }
    return Case(forward, inputs, {"m": m, "n": n, "k": k}, families)


def _windows(
    forward: str, sizes: tuple[int, ...], rows: str, columns: str, body: str, **more: str
) -> Case:
    fields = {"body": body, "rows": f"batch * channels * ({rows})", "columns": columns}
    named = dict[str, int](zip(_IMAGES.split(", "), sizes, strict=True))
    return Case(forward, {"x": _IMAGES, **more}, named, {"pointwise": fields})


_PEAK, _POWERS = ("peak", "-INFINITY", "x[at]", _MAX), ("sum", "0", "exp(x[at] - peak)", _SUM)
_SQUARES = ("sum", "0", "x[at] * x[at]", _SUM)
_TAPS = "for (int r = 0; r < 3; r++) for (int s = 0; s < 3; s++)"

FITTED = {
    "relu": _map("x.relu()", "max((real)x[at], (real)0)", 4096, 8192),
    "tanh-gate": _map("x.tanh() * y", "tanh((real)x[at]) * y[at]", 16384, 512, _XY),
    "scale-rows": _map("x * s[:, None]", "(real)x[at] * s[i]", 512, 32768, _X | {"s": "m"}),
    "row-sum": _rows("x.sum(1)", "sum", 8192, 4096, ("sum", "0", "x[at]", _SUM)),
    "row-max-short": _rows("x.amax(1)", "peak", 131072, 128, _PEAK),
    "softmax": _rows("x.softmax(1)", "exp(x[at] - peak) / sum", 4096, 4096, _PEAK, _POWERS),
    "l2-norm-long": _rows(
        "x / (x.square().sum(1, True) + 1).sqrt()", "x[at] * rsqrt(sum + 1)", 256, 65536, _SQUARES
    ),
    "column-sum": _of("columns", "x.sum(0)", 8192, 4096, start="0", term="x[at]", combine=_SUM),
    "sum": _of("total", "x.sum()", 4096, 4096, term="x[at]"),
    "transpose": _transpose("x.t()", "x[at]", 4096, 4096),
    "matmul": _matmul("x @ w", 2048, 2048, 1024),
    "matmul-nt": _matmul("x @ w.t()", 512, 1024, 2048, w="n, k"),
}
HELD_OUT = {
    "gelu": _map("F.gelu(x)", "x[at] * (real)0.5 * (1 + erf(x[at] * (real)M_SQRT1_2))", 8192, 4096),
    "swiglu": _map("F.silu(x) * y", "x[at] / (1 + exp(-(real)x[at])) * y[at]", 2048, 11008, _XY),
    "bias-leaky-relu": _map(
        "F.leaky_relu(x + b)",
        "max((real)x[at] + b[j], ((real)x[at] + b[j]) * (real)0.01)",
        32768,
        768,
        _X | {"b": "n"},
    ),
    "layer-norm": _rows(
        "F.layer_norm(x, x.shape[1:], g, b)",
        "(x[at] - mean / n) * rsqrt(spread / n + 1e-5f) * g[j] + b[j]",
        16384,
        1024,
        ("mean", "0", "x[at]", _SUM),
        ("spread", "0", "(x[at] - mean / n) * (x[at] - mean / n)", _SUM),
        inputs=_X | {"g": "n", "b": "n"},
    ),
    "rms-norm": _rows(
        "x * (x.square().mean(1, True) + 1e-5).rsqrt()",
        "x[at] * rsqrt(sum / n + 1e-5f)",
        2048,
        8192,
        _SQUARES,
    ),
    "log-softmax": _rows("x.log_softmax(1)", "x[at] - peak - log(sum)", 512, 50257, _PEAK, _POWERS),
    "log-sum-exp": _rows("x.logsumexp(1)", "peak + log(sum)", 65536, 256, _PEAK, _POWERS),
    "matvec": _rows(
        "x @ v", "sum", 4096, 14336, ("sum", "0", "x[at] * v[j]", _SUM), inputs=_X | {"v": "n"}
    ),
    "column-max": _of(
        "columns", "x.amax(0)", 32768, 512, start="-INFINITY", term="x[at]", combine=_MAX
    ),
    "vecmat": _of(
        "columns",
        "u @ x",
        2048,
        16384,
        _X | {"u": "m"},
        start="0",
        term="u[i] * x[at]",
        combine=_SUM,
    ),
    "dot": _of("total", "(x * y).sum()", 2048, 12288, _XY, term="x[at] * y[at]"),
    "add-transpose": _transpose("(x + y).t()", "x[at] + y[at]", 16384, 1000, _XY),
    "linear-relu": _matmul(
        "(x @ w.t() + bias).relu()", 4096, 1024, 768, w="n, k", epilogue="max(v + bias[j], 0.f)"
    ),
    "matmul-tn": _matmul("x.t() @ w", 768, 768, 4096, x="k, m"),
    "matmul-small-k": _matmul("x @ w", 4096, 4096, 64),
    "cumsum": _of("scan", "x.cumsum(1)", 4096, 4096, term="x[at]"),
    "masked-cumsum": _of(
        "scan", "(x * (y > 0)).cumsum(1)", 32768, 512, _XY, term="x[at] * (y[at] > 0)"
    ),
    "max-pool": _windows(
        "F.max_pool2d(x, 2)",
        (32, 32, 192, 192),
        "height / 2",
        "width / 2",
        "const float* p = x + ((size_t)i / (height / 2) * height + i % (height / 2) * 2) * width "
        "+ 2 * j;"
        " real v = max(max((real)p[0], (real)p[1]), max((real)p[width], (real)p[width + 1]));",
    ),
    "depthwise-conv": _windows(
        "F.conv2d(x, w, groups=len(w))",
        (16, 64, 128, 128),
        "height - 2",
        "width - 2",
        f"int plane = i / (height - 2), y = i % (height - 2); real v = 0; {_TAPS}"
        " v += (real)x[(plane * height + y + r) * width + j + s] * w[plane % channels * 9 + r * "
        "3 + s];",
        w="channels, 1, 3, 3",
    ),
    "conv": _windows(
        "F.conv2d(x, w)",
        (16, 32, 64, 64),
        "height - 2",
        "width - 2",
        "int plane = i / (height - 2), y = i % (height - 2), f = plane % channels; real v = 0;"
        f" for (int c = 0; c < channels; c++) {_TAPS}"
        " v += (real)x[((plane - f + c) * height + y + r) * width + j + s] * w[(f * channels + "
        "c) * 9 + r * 3 + s];",
        w="channels, channels, 3, 3",
    ),
}
