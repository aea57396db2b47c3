"""Records a plan's launches once for each shape, as a CUDA graph, and replays them."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

from ..tensors import capturing
from .calls import NoGradient

Tensors = list[torch.Tensor]
_MOST_GRAPHS = 16
_ON_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ON_THE_HOST |= {torch.Tag.nondeterministic_seeded}


class _Watch(TorchDispatchMode):
    """Finds what PyTorch does, in the layers left to it, that a graph cannot hold."""

    fits_a_graph = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = (x for x in pytree.tree_leaves((args, result)) if isinstance(x, torch.Tensor))
        if _ON_THE_HOST.intersection(func.tags) or any(x.is_cpu for x in tensors):
            self.fits_a_graph = False
        return result


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Any
    needs_gradient: bool


class Replays:
    """Its graphs share their memory, so one runs at a time, and results are copied out at once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Recording | None] = {}
        self._lock, self._done = threading.Lock(), None

    def __reduce__(self) -> Any:
        return Replays, ()

    def run(
        self, work: Callable[[Tensors], Any], key: Hashable, inputs: Tensors, weights: Tensors
    ) -> Any:
        """`key` stands for all else that `work` depends on."""
        if not _can_replay(inputs):
            return work(inputs)
        shapes = tuple((x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in inputs)
        key = key, shapes, tuple((x.data_ptr(), x.dtype) for x in weights), _modes()
        with self._lock, torch.cuda.device(inputs[0].device):
            if key not in self._known:
                with _Watch() as watch:
                    result = work(inputs)
                fits = watch.fits_a_graph and _are_new(result, inputs + weights)
                self._known[key] = self._record(work, inputs, result) if fits else None
                if len(self._known) > _MOST_GRAPHS:
                    torch.cuda.synchronize()  # The oldest may still be running.
                    del self._known[next(iter(self._known))]
                return result
            recording = self._known[key]
            return work(inputs) if recording is None else self._replay(recording, inputs)

    def _record(self, work: Callable[[Tensors], Any], inputs: Tensors, result: Any) -> _Recording:
        others = (x for x in self._known.values() if x and x.inputs[0].device == inputs[0].device)
        graph, pool = torch.cuda.CUDAGraph(), next((x.graph.pool() for x in others), None)
        with torch.inference_mode(False):  # Later calls write to them, in any mode.
            fixed = [x.new_empty_strided(x.shape, x.stride()) for x in inputs]
        # Autocast's cached copies of weights would be gone by the time of a replay.
        casting = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        with (
            torch.no_grad(),
            torch.autocast("cuda", casting[1], casting[0], cache_enabled=False),
            capturing(graph, torch.cuda.Stream(), pool),
        ):
            outputs = work(fixed)
        needs_gradient = any(x.requires_grad for x in pytree.tree_leaves(result))
        return _Recording(graph, fixed, outputs, needs_gradient)

    def _replay(self, recording: _Recording, inputs: Tensors) -> Any:
        leaves, structure = pytree.tree_flatten(recording.outputs)

        def compute() -> tuple[torch.Tensor, ...]:
            stream = torch.cuda.current_stream()
            if self._done:
                stream.wait_event(self._done)
            for fixed, x in zip(recording.inputs, inputs, strict=True):
                fixed.copy_(x)
            recording.graph.replay()
            results = tuple(x.clone() for x in leaves)
            self._done = stream.record_event()
            return results

        anchor = torch.empty(0, requires_grad=recording.needs_gradient)
        return pytree.tree_unflatten(NoGradient.apply(compute, anchor, *inputs), structure)


def _modes() -> Hashable:
    casting = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return casting, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _can_replay(inputs: Tensors) -> bool:
    return (
        bool(inputs)
        and all(x.is_cuda and x.numel() and 0 not in x.stride() for x in inputs)
        and not any(x.data_ptr() % 16 for x in inputs)  # Other kernels would serve a copy.
        and not torch.cuda.is_current_stream_capturing()
        and not is_in_torch_dispatch_mode()
    )


def _are_new(result: Any, older: Tensors) -> bool:
    """Whether all results are tensors that share no memory, so that copies can stand for them."""
    leaves = pytree.tree_leaves(result)
    if not all(isinstance(x, torch.Tensor) and x.numel() for x in leaves):
        return False
    places = {x.untyped_storage().data_ptr() for x in leaves}
    return len(places - {x.untyped_storage().data_ptr() for x in older}) == len(leaves)
