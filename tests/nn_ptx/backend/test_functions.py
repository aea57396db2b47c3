"""Each function of one number, over the whole range of each float type."""

import math

import pytest
import torch
from torch.nn import functional

FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan "
FUNCTIONS += "sinh cosh tanh asinh acosh atanh erf erfc erfinv sigmoid silu mish softplus"
SPECIAL = [0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 88.7, -103, 709.7, -740, math.pi]


def numbers(dtype):
    """All of a 16-bit type, and otherwise random bits and ordinary numbers."""
    if dtype.itemsize == 2:
        return torch.arange(1 << 16).to(torch.int16).view(dtype)
    bits = torch.randint(256, (4000 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    bits = bits[~bits.isnan()]  # A signalling NaN changes what some references give.
    near = torch.randn(3000, dtype=dtype)
    return torch.cat([bits, near, near * 20, 1 + near / 1e4, torch.tensor(SPECIAL, dtype=dtype)])


def last_bits(ours, exact):
    """The error, in steps of our type. Below 1e-30 all counts as zero."""
    same = (ours == exact.to(ours.dtype)) | ours.isnan() & exact.isnan()
    limits = torch.finfo(ours.dtype)
    step = (exact.abs().clamp(min=limits.tiny) * limits.eps).clamp(min=1e-30)
    return ((ours - exact).abs() / step).nan_to_num(math.inf).masked_fill(same, 0)


@pytest.mark.parametrize(
    ("dtype", "most"),
    [
        (torch.bfloat16, 0.75),
        pytest.param(torch.float16, 0.75, marks=pytest.mark.long),
        (torch.float32, 4),
        pytest.param(torch.float64, 5, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_functions_are_right_to_their_last_bits(place, dtype, most):
    chosen = {x: getattr(torch, x, None) or getattr(functional, x) for x in FUNCTIONS.split()}
    x, strict = numbers(dtype), {"strict": True}
    compiled = torch.compile(
        lambda x: [f(x) for f in chosen.values()], backend="ptxgym", options=strict
    )
    errors = {
        name: last_bits(ours.cpu(), function(x.double()))
        for (name, function), ours in zip(chosen.items(), compiled(x.to(place)), strict=True)
    }
    for name in ("sin", "cos", "tan") * (dtype == torch.float64):
        # Beyond 2^48 the angle is right to 1e-16, which shows beside a zero or a pole.
        errors[name] *= torch.where(x.abs() > 2**48, (x.sin() * x.cos()).abs().nan_to_num(), 1)
    worst = {name: (e.max().item(), x[e.argmax()].item()) for name, e in errors.items()}
    assert {name: pair for name, pair in worst.items() if pair[0] > most} == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_functions_of_two_numbers(place, dtype):
    special = torch.tensor([*SPECIAL, 2, -2, 3, -3, 0.5, -0.5], dtype=dtype)
    a, b = torch.cartesian_prod(special, special).T
    more = numbers(dtype)
    a, b = torch.cat([a, more]), torch.cat([b, more.roll(2000)])
    chosen = [torch.pow, torch.atan2, torch.hypot, torch.copysign, torch.maximum, torch.fmin]
    compiled = torch.compile(
        lambda a, b: [f(a, b) for f in (*chosen, torch.fmod)], backend="ptxgym"
    )
    *found, rest = (x.cpu() for x in compiled(a.to(place), b.to(place)))
    errors = {
        f.__name__: last_bits(x, f(a.double(), b.double()))
        for f, x in zip(chosen, found, strict=True)
    }
    worst = {name: (e.max().item(), a[e.argmax()], b[e.argmax()]) for name, e in errors.items()}
    assert {
        name: x for name, x in worst.items() if x[0] > (4 if dtype == torch.float32 else 40)
    } == {}
    exact = [
        math.fmod(x, y) if math.isfinite(x) and y else math.nan
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    assert not last_bits(rest, torch.tensor(exact, dtype=torch.float64)).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_functions_that_cancel_are_as_right_as_eager(agrees, dtype):
    def function(x):
        return functional.gelu(x), functional.gelu(x, approximate="tanh"), x.lgamma(), x.digamma()

    agrees(function, torch.linspace(-7.3, 7.3, 5001).to(dtype))


def test_a_quotient_of_bfloat16s_is_exactly_eagers(place):
    a = (1 + torch.arange(128, device=place) / 128).bfloat16()
    assert torch.equal(torch.compile(torch.div, backend="ptxgym")(a[:, None], a), a[:, None] / a)
