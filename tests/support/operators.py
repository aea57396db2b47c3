"""Runs PyTorch's own operator samples through the backend.

`python -m support.operators [--dtype T] [--device D] [--samples N] [--backward] [--dynamic]
[NAME...]` counts the entries that pass strictly. It fails if any gives a wrong answer, or if one
of those that are pinned in strict_operators.txt is left to PyTorch.
`--pin` writes that file anew.
"""

import argparse
import collections
import functools
import multiprocessing
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ptxgym.nn_ptx.backend import FallbackWarning, accuracy
from ptxgym.runtime.device import usable_cores

from .layers import prepare_process

STRICT, LEFT, UNTRACED, WRONG = "strict", "left to PyTorch", "refused before the backend", "wrong"
UNTAKEN = "not in this type, or this release"
# Their results are random, undefined, or a matter of addresses.
_UNREPEATABLE = "empty rand bernoulli dropout normal uniform multinomial exponential cauchy "
_UNREPEATABLE += "geometric rrelu fractional_max_pool resize partial_views lowrank"
PINNED = Path(__file__).with_name("strict_operators.txt")


@functools.cache
def entries():
    # This import forbids setting PyTorch's flags, which other tests do as users would.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return {
        x.full_name: x for x in op_db if not any(y in x.full_name for y in _UNREPEATABLE.split())
    }


def pinned():
    """The entries that compile strictly, forward and in float32."""
    return PINNED.read_text().split()


def _as_function(entry, sample):
    leaves, layout = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def function(*tensors):
        given = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            given[place] = tensor
        first, arguments, keywords = tree_unflatten(given, layout)
        return operator(first, *arguments, **keywords)

    operator = entry.op
    return function, [leaves[n] for n in places]


def _with_gradients(function):
    def differentiated(*tensors):
        found = [x for x in tree_leaves(function(*tensors)) if getattr(x, "requires_grad", False)]
        wanted = [x for x in tensors if x.requires_grad]
        weights = [(torch.arange(x.numel()) % 5 - 1.5).to(x).view(x.shape) for x in found]
        return found and torch.autograd.grad(found, wanted, weights, materialize_grads=True)

    return differentiated


def _outcome(entry, sample, backward, dynamic):
    function, tensors = _as_function(entry, sample)
    wrapped = _with_gradients if backward else lambda x: x
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="ptxgym", fullgraph=True, dynamic=dynamic)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            accuracy.check_call(wrapped(function), wrapped(compiled), tensors)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[:300]}, for {sample.summary()}"[:700]
            torch._dynamo.reset()
            try:  # The fault is not ours if PyTorch's own tracing has it too.
                traced = torch.compile(
                    function, backend="aot_eager", fullgraph=True, dynamic=dynamic
                )
                accuracy.check_call(wrapped(function), wrapped(traced), tensors)
            except Exception:
                return UNTRACED, cause
            return WRONG, cause
    left = [str(x.message) for x in caught if x.category is FallbackWarning]
    return (LEFT, left[0]) if left else (STRICT, "")


def outcome(name, dtype=torch.float32, device="cpu", samples=None, backward=False, dynamic=False):
    """The worst among an entry's samples, or among so many of them, with its cause."""
    if (entry := entries().get(name)) is None:
        return UNTAKEN, "PyTorch has no such entry"
    types = entry.supported_backward_dtypes if backward else entry.supported_dtypes
    if dtype not in types(device) or backward and not entry.supports_autograd:
        return UNTAKEN, f"it does not take {dtype}"
    torch.manual_seed(0)
    found = list(entry.sample_inputs(device, dtype, requires_grad=backward))
    found = random.Random(0).sample(found, min(len(found), samples or len(found)))
    order = [STRICT, UNTRACED, LEFT, WRONG]
    outcomes = (_outcome(entry, x, backward, dynamic) for x in found)
    return max(outcomes, key=lambda x: order.index(x[0]), default=(UNTRACED, "it has no samples"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", type=lambda x: getattr(torch, x), default=torch.float32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--pin", action="store_true")
    options = vars(parser.parse_args())
    names, pins = options.pop("names") or list(entries()), options.pop("pin")
    by_kind = collections.defaultdict(set)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(usable_cores(), context, prepare_process) as pool:
        outcomes = pool.map(functools.partial(outcome, **options), names)
        for name, (kind, cause) in zip(names, outcomes, strict=True):
            by_kind[kind].add(name)
            if kind != STRICT:
                print(f"{kind}: {name}: {' '.join(cause.split())}", flush=True)
    print({kind: len(found) for kind, found in by_kind.items()})
    if pins:
        PINNED.write_text("".join(f"{x}\n" for x in sorted(by_kind[STRICT])))
    is_usual = options["dtype"] is torch.float32 and not options["backward"]
    if lost := sorted(by_kind[LEFT].intersection(pinned())) if is_usual else []:
        print("no longer strict:", *lost)
    return bool(by_kind[WRONG] or lost)


if __name__ == "__main__":
    sys.exit(main())
