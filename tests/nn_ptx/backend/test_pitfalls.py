"""Cases that some compiler has had wrong. The right answer is eager PyTorch's."""

import pytest
import torch
from torch import arange, randn, tensor
from torch.nn import functional

from ptxgym.nn_ptx.backend.explaining import recording

NAN, INF = float("nan"), float("inf")


def exp_before_it_changes(a):
    b = a.exp()
    a.exp_()
    return b


def copy_then_change_the_source(old, new):
    old[:] = new[:]
    return new.mul_(3)


def put_then_flip(a, rows):
    a[rows] = a + 1
    return a.sub_(a.flip(0))


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def shift_in_place(a):
    a[1:] = a[:-1].clone()
    a[:, ::2] *= 2
    return a.sum(0)


def adam(p, gradient, mean, square):
    mean.lerp_(gradient, 0.1)
    square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    p.addcdiv_(mean, square.sqrt() + 1e-8, value=-0.1)


CASES = {
    "exp-in-place": (exp_before_it_changes, lambda: [randn(300)]),
    "copy": (copy_then_change_the_source, lambda: [randn(300), randn(300)]),
    "put": (put_then_flip, lambda: [randn(600, 3), torch.randperm(600)]),
    "swap": (swap, lambda: [randn(40, 9), randn(9, 40).T]),
    "shift": (shift_in_place, lambda: [randn(700, 6)]),
    "own-transpose": (lambda a: a.copy_(a.T + 1), lambda: [randn(70, 70)]),
    "own-mean": (lambda a: a.sub_(a.mean(1, keepdim=True)), lambda: [randn(5, 700)]),
    "own-first-row": (lambda a: a.div_(a[:1].clone()), lambda: [randn(900, 4)]),
    "offset": (lambda a: (a[1:], a[1:] * 2), lambda: [randn(9, 5)[2:, 1:]]),
    "transposed-max": (lambda a, b: (a - b).max(1), lambda: [randn(40, 40), randn(40, 40).T]),
    "wide-arange": (lambda a: arange(6, device=a.device) * 1_500_000_000 + a, lambda: [arange(6)]),
    "nan-argmax": (lambda a: a.sqrt().argmax(), lambda: [tensor([4.0, -1, 9])]),
    "first-tie": (lambda a: (a.argmax(1), a.argmin(0)), lambda: [torch.randint(3, (50, 300))]),
    "unsigned": (lambda a: -a < 100, lambda: [arange(256).to(torch.uint8)]),
    "half-overflow": (lambda a: a.half().square().float(), lambda: [tensor([300.0, 3])]),
    "empty-cat": (lambda a, b: torch.cat([a, b, a]), lambda: [randn(3, 4), randn(0)]),
    "scalar-mean": (lambda a: (a.mean(), a.var(), a.cumsum(0), a.softmax(0)), lambda: [randn(())]),
    "empty": (lambda a: (a.sum(0), a.mean(0), a.prod(0), a + 1, a.any()), lambda: [randn(0, 3)]),
    "large-softmax": (lambda a: a.softmax(1), lambda: [tensor([[1e3, 1e3], [-2e4, -2e4]])]),
    "masked-row": (lambda a: (a.softmax(1), a.logsumexp(1)), lambda: [torch.full((2, 40), -INF)]),
    "variance": (lambda a: a.var(1), lambda: [randn(3, 5000) + 1e4]),
    "nan-extremes": (
        lambda a: (a.amax(1), a.clamp(0, 1), a.relu(), a.sort(), a.cummax(1), a.median(1)[0]),
        lambda: [randn(3, 50).index_fill(1, tensor([7]), NAN)],
    ),
    "ceil-mode": (
        lambda a: functional.max_pool1d(a, 2, 2, 1, ceil_mode=True),
        lambda: [arange(1.0, 6)[None]],
    ),
    "adaptive": (lambda a: functional.adaptive_avg_pool1d(a, 3), lambda: [arange(1.0, 6)[None]]),
    "floor-division": (
        lambda a, b: (a // b, a % b, a.fmod(b), a.float() // b, a.float() % b),
        lambda: [arange(-9, 9)[:, None], tensor([-4, -1, 3, 7])],
    ),
    "promotion": (
        lambda a, b, c: (a + b, a * 0.5, b + c, a / a, c | c, torch.where(c, a, b), c.sum()),
        lambda: [arange(5).to(torch.int8), randn(5).bfloat16(), randn(3, 1) > 0],
    ),
    "bits": (
        lambda a: (a.view(torch.int32) >> 3, a.view(torch.uint8) + 1, a.view(torch.int64) ^ 1),
        lambda: [randn(3, 4)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_known_pitfall(agrees, name):
    function, inputs = CASES[name]
    agrees(function, *inputs(), reparse=True)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (torch.float32, torch.float16),
        (torch.float32, torch.bfloat16),
        (torch.float64, torch.float32),
        (torch.int32, torch.float32),
        (torch.int64, torch.int32),
        (torch.int32, torch.uint8),
        (torch.float32, torch.int32),
    ],
)
def test_a_cast_there_and_back_loses_what_it_should(place, wide, narrow):
    def lost(a):
        return a.to(narrow).to(wide) - a

    scale = 50 if wide.is_floating_point else 2.0 ** (8 * wide.itemsize - 5)
    a = (randn(300, dtype=torch.float64) * scale).to(place, wide)
    assert lost(a).any() and torch.equal(torch.compile(lost, backend="ptxgym")(a), lost(a))


def test_an_optimiser_step_is_one_kernel_in_place(agrees):
    (kernel,) = agrees(adam, randn(999), randn(999), randn(999), torch.rand(999))
    assert (kernel.sass.count("INPUT"), kernel.sass.count("OUTPUT")) == (1, 3)


def test_a_returned_view_shares_its_inputs_memory(place):
    whole = randn(9, 5, device=place)
    view, double = torch.compile(lambda a: (a[1:].T, a * 2), backend="ptxgym")(whole[2:])
    view.zero_()
    assert not whole[3:].any() and whole[:3].all() and double.all()


@pytest.mark.long
def test_a_new_size_needs_no_new_tracing(place):
    def function(a, n):
        filled = torch.full((a.shape[0],), n, device=a.device)
        return (a.softmax(1) * filled[:, None]).flatten().cumsum(0)

    compiled = torch.compile(function, backend="ptxgym", dynamic=True, options={"strict": True})
    for call, (rows, columns, n) in enumerate([(3, 5, 7), (40, 301, 9), (6, 6, 2), (3, 5, 8)]):
        a = randn(rows, columns, device=place, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            with recording() as ran:
                ours = compiled(a, n)
        eager = function(a, n)
        assert ran
        torch.testing.assert_close(ours, eager)
        gradients = (torch.autograd.grad(x.sin().sum(), a) for x in (ours, eager))
        torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


def test_one_compiled_function_takes_aligned_and_unaligned_inputs(place):
    compiled, whole = torch.compile(lambda a: a * 2, backend="ptxgym"), randn(1 << 19, device=place)
    for start in (0, 1, 4, 3):
        part = whole[start : start + (1 << 18)]
        assert torch.equal(compiled(part), part * 2)
