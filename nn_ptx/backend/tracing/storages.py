"""Graphs that depend on how tensors lie in their storages, or that share storages between results.

The compiler sees an input as starting at its first element, and each array as having one type.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..trees import whole_storage
from .nodes import views_behind

aten = torch.ops.aten
_OFFSET_POSITIONS = {aten.as_strided.default: 3, aten.as_strided_copy.default: 3}
_OFFSET_POSITIONS |= {aten.as_strided_scatter.default: 4}
# Each gives a changed copy of its first argument's whole storage.
_KEEP_STORAGE = {aten.copy.default, aten.as_strided_scatter.default, aten.slice_scatter.default}
_KEEP_STORAGE |= {aten.select_scatter.default, aten.diagonal_scatter.default}
_DROPOUTS = torch.nn.functional.dropout, torch.dropout
_SWAP_STORAGE = ("aten.set_", "inductor.resize_storage_bytes_")


def _has_offset(node: Node) -> bool:
    if (position := _OFFSET_POSITIONS.get(node.target)) is None:  # pyright: ignore[reportArgumentType]
        return False
    return (*node.args, node.kwargs.get("storage_offset"), None)[position] is not None


def _laid_out(storage: Tensor, layout: tuple[Any, ...]) -> Tensor:
    return storage.as_strided(*layout)


def _keeping_storage(op: Any, x: Tensor, part: Tensor, *rest: Any, **options: Any) -> Tensor:
    if x.untyped_storage().nbytes() <= x.nbytes:
        return op(x, part, *rest, **options)
    storage, layout = storage_and_layout(x)
    changed = _laid_out(storage.clone(), layout)
    if op is aten.as_strided_scatter.default:
        changed.as_strided(*rest, **options).copy_(part)
        return changed
    return changed.copy_(op(x, part, *rest, **options))


def storage_and_layout(x: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    return whole_storage(x), (tuple(x.shape), x.stride(), x.storage_offset())


def pass_whole_storages(module: GraphModule) -> list[int]:
    """`as_strided` counts its offset from a storage's start, and may reach any part of it.

    Returns the inputs that it reads. The graph now takes their storages, and their layouts last.
    """
    graph = module.graph
    inputs = module.graph.find_nodes(op="placeholder")
    chains = (views_behind(x, _KEEP_STORAGE) for x in graph.nodes if _has_offset(x))
    if not (involved := {node for chain in chains for node in chain}):
        return []
    for node in (x for x in involved if x.target in _KEEP_STORAGE):
        node.target, node.args = _keeping_storage, (node.target, *node.args)  # pyright: ignore
    start = next(x for x in graph.nodes if x.op != "placeholder")
    storages = [x for x in inputs if x in involved]
    with graph.inserting_before(start):
        layouts = [graph.placeholder(f"{x.name}_layout") for x in storages]
        for storage, layout in zip(storages, layouts, strict=True):
            view = graph.call_function(_laid_out, (storage, layout))
            storage.replace_all_uses_with(view, lambda user, view=view: user is not view)
    module.recompile()
    return [inputs.index(x) for x in storages]


def _changes_type(chain: list[Node]) -> bool:
    tensors = (x.meta.get("val") for x in chain)
    return len({(x.dtype, x.is_conj(), x.is_neg()) for x in tensors if isinstance(x, Tensor)}) > 1


def aliasing_steps(module: GraphModule, num_user_outputs: int | None) -> set[Node]:
    """The nodes that compute nothing, and must act on the real tensors.

    Those are `tensor.data = ...`, and the views of another type between two results. It copies
    such views to the graph's end, so that their other readers stay fused.
    """
    graph = module.graph
    output = module.graph.output_node()
    steps = {node for node in graph.nodes if str(node.target).startswith(_SWAP_STORAGE)}
    results: list[Any] = [*output.args[0]]  # pyright: ignore
    visible = enumerate(results[:num_user_outputs])
    chains = {n: views_behind(x) for n, x in visible if isinstance(x, Node)}
    uses = Counter(chain[0] for chain in chains.values())
    for n, (base, *views) in chains.items():
        if uses[base] > 1 and base.op != "placeholder" and _changes_type([base, *views]):
            copied = {base: base}
            with graph.inserting_before(output):
                for view in views:
                    copied[view] = graph.node_copy(view, lambda x, made=copied: made.get(x, x))
                    steps.add(copied[view])
            results[n] = copied[views[-1]]
            output.args = (tuple(results),)
    return steps


def _is_idle(input: Any, p: Any = 0.5, training: Any = True, *_: Any, **named: Any) -> bool:
    return not named.get("train", training) or p == 0


def skip_idle_dropouts(module: GraphModule) -> None:
    """In eager PyTorch such a dropout returns its input itself, and when traced it gives a copy."""
    for part in (x for x in module.modules() if isinstance(x, GraphModule)):
        for node in list(part.graph.nodes):
            if node.target in _DROPOUTS and _is_idle(*node.args, **node.kwargs):
                node.replace_all_uses_with((*node.args, node.kwargs.get("input"))[0])  # pyright: ignore[reportArgumentType]
                part.graph.erase_node(node)
        part.recompile()
