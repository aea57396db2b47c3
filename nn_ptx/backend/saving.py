"""What a training step saves for its backward pass, and what that computes again.

PyTorch's partitioner finds the cheapest cut through the joint graph. These rewrites give it
cheaper ones to find, where our kernels can use them.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node

from ...compiler.graph.indices import dense_strides
from ...compiler.graph.operators.pooling import each_axis
from .merging import merge_equal_nodes, separate_gradients
from .operations.windows import INTERPOLATIONS
from .recomputing import recompute_scores
from .saved_layouts import lay_out_saved_tensors, save_old_values
from .tracing.nodes import has_tag, times_returned, views_behind

aten = torch.ops.aten
# Whole, these would keep log-probabilities of twice the logits' size for the backward pass.
_LOSSES = ["_log_softmax", "_log_softmax_backward_data", "nll_loss_forward", "nll_loss_backward"]
# The partitioner does not know that these are elementwise, and would always save their inputs.
_SLOPES = ["hardtanh_backward", "hardswish_backward", "leaky_relu_backward"]
_is_rewriting = contextvars.ContextVar("whether a rewrite calls its own operator", default=False)


def _around(op: Any, rewrite: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition that may call the operator itself. It is for sizes that do not vary."""

    def decomposition(*given: Any) -> Any:
        sizes = (size for x in given if isinstance(x, Tensor) for size in (*x.shape, *x.stride()))
        if _is_rewriting.get() or not all(isinstance(size, int) for size in sizes):
            return NotImplemented
        token = _is_rewriting.set(True)
        try:
            return rewrite(op, *given)
        finally:
            _is_rewriting.reset(token)

    return decomposition


def _normalised_apart(op: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """A batch norm's result, as a map of its input and its statistics that can be done again."""
    whole, mean, inverse, *more = op(x, weight, bias, *rest)
    is_training = rest[-3]
    if not is_training or mean.element_size() < 4:
        return whole, mean, inverse, *more
    shape = [-1, *[1] * (x.ndim - 2)]
    y = (x - mean.view(shape)) * inverse.view(shape)
    y = y if weight is None else y * weight.view(shape)
    y = (y if bias is None else y + bias.view(shape)).to(x.dtype)
    return y if y.stride() == whole.stride() else whole, mean, inverse, *more


def _without_running_statistics(
    op: Any, gradient: Tensor, x: Tensor, weight: Any, *rest: Any
) -> Any:
    """In training, a batch norm's gradient takes them and does not read them."""
    _, _, mean, inverse, is_training, *more = rest
    if not is_training:
        return NotImplemented
    return op(gradient, x, weight, None, None, mean, inverse, True, *more)


def _from_offsets(rank: int, op: Any, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """A maximum's place in its window takes a byte or two, and x is needed only for its layout."""
    *settings, chosen = rest
    size, stride, padding, dilation, _ = settings
    each = (each_axis(values, rank) for values in (size, stride or size, padding, dilation))
    corners, reach = 0, 0
    for axis, step, taps, stride, padding, dilation in zip(
        range(-rank, 0), dense_strides(x.shape[-rank:]), *each, strict=True
    ):
        starts = (
            torch.arange(chosen.shape[axis], device=x.device) * (stride * step) - padding * step
        )
        corners = starts.view(-1, *[1] * (-1 - axis)) + corners
        reach += (taps - 1) * dilation * step
    narrow = torch.uint8 if reach < 1 << 8 else torch.int16 if reach < 1 << 15 else torch.int64
    offsets = (chosen - corners).to(narrow)
    return op(
        gradient, gradient.new_empty_strided(x.shape, x.stride()), *settings, offsets + corners
    )


_REWRITES: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit_functional.default: _normalised_apart,
    aten._native_batch_norm_legit.no_stats: _normalised_apart,
    aten.native_batch_norm_backward.default: _without_running_statistics,
    aten.max_pool2d_with_indices_backward.default: functools.partial(_from_offsets, 2),
    aten.max_pool3d_with_indices_backward.default: functools.partial(_from_offsets, 3),
}
DECOMPOSITIONS = {op: _around(op, rewrite) for op, rewrite in _REWRITES.items()}
DECOMPOSITIONS |= get_decompositions([getattr(aten, x) for x in (*_LOSSES, *_SLOPES, "detach")])


@contextlib.contextmanager
def interpolations_whole() -> Iterator[None]:
    """PyTorch takes them apart before autograd sees them, and their gradients then need atomics."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    ops = [getattr(getattr(aten, x), form) for x in INTERPOLATIONS for form in ("default", "vec")]
    taken = {
        op: {key: op.py_kernels.pop(key) for key in keys if key in op.py_kernels} for op in ops
    }
    try:
        for op in ops:
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in taken.items():
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


def _large_source(node: Node) -> Node:
    """The one tensor of its own size from which a node follows element by element."""
    shape = node.meta["val"].shape
    while node.target is aten._to_copy.default or has_tag(node, torch.Tag.pointwise):
        values = {given: given.meta.get("val") for given in node.all_input_nodes}
        large = [x for x, value in values.items() if getattr(value, "shape", None) == shape]
        if len(large) != 1:
            break
        (node,) = large
    return node


def _masks_from_inputs(module: GraphModule) -> None:
    """A ReLU's gradient reads its result. After a norm, whose input is read anyway, it need not."""
    for node in module.graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        _, result, threshold = node.args
        while isinstance(result, Node) and result.target in (
            aten.alias.default,
            aten.detach.default,
        ):
            result = result.args[0]
        if isinstance(result, Node) and result.target is aten.relu.default and threshold == 0:
            (given,) = result.all_input_nodes
            readers = _large_source(given).users
            if any(user.target is aten.native_batch_norm_backward.default for user in readers):
                node.update_arg(1, given)


def _without_round_trips(module: GraphModule) -> None:
    """Autocast narrows what a float32 layer has just widened, and that copy would be saved too."""
    for node in module.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        (wide,) = node.all_input_nodes
        if wide.target is not aten._to_copy.default or times_returned(node):
            continue
        (source,) = wide.all_input_nodes
        before, between, after = (x.meta["val"] for x in (source, wide, node))
        forms = {repr((x.dtype, x.device, x.stride(), x.storage_offset())) for x in (before, after)}
        is_exact = (
            before.dtype in (torch.bfloat16, torch.float16) and between.dtype is torch.float32
        )
        if is_exact and len(forms) == 1 and not _is_the_callers(source):
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)


def _is_the_callers(node: Node) -> bool:
    """Then the caller could write to it before the backward pass."""
    owner = views_behind(node)[0]
    return owner.op == "placeholder" or bool(times_returned(owner))


def keep_version_counters(forward: GraphModule, about: Any) -> None:
    """AOTAutograd gives a returned view a new counter, which hides writes to a saved tensor."""
    results: Any = forward.graph.output_node().args[0]
    owners = [views_behind(x)[0] if isinstance(x, Node) else None for x in results]
    returned, saved = owners[about.num_mutated_inp_runtime_indices :], owners[about.num_forward :]
    hidden = [index for index in about.unsafe_view_out_indices if returned[index] not in saved]
    about.unsafe_view_out_indices, about.num_unsafe_view_outputs = hidden, len(hidden)


def partitioned(module: GraphModule, *given: Any, **options: Any) -> Any:
    _without_round_trips(module)
    _masks_from_inputs(module)
    recompute_scores(module)
    merge_equal_nodes(module)
    with config.patch(cse=False):  # pyright: ignore[reportAttributeAccessIssue]
        passes = min_cut_rematerialization_partition(module, *given, **options)
    separate_gradients(passes[1])
    lay_out_saved_tensors(*passes, options["num_fwd_outputs"])
    save_old_values(*passes, options["num_fwd_outputs"])
    for own in passes:
        own.recompile()
    return passes
