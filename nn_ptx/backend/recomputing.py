"""Makes the backward pass of attention that was written out compute its scores again.

The forward pass then saves two numbers for each query in place of its probabilities, and the
compiler can fuse both passes. Nothing here depends on that: the graph stays right if it does not.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from ...compiler.fusion.attention.scores import WIDEST_HEAD
from ...compiler.graph.operators.attention_gradients import FEW_KEYS
from . import philox
from .attention import fits
from .running.host import FUNCTIONS
from .tracing.nodes import has_tag, is_view

aten = torch.ops.aten
_MATMULS = aten.bmm.default, aten.mm.default, aten.baddbmm.default, aten.addmm.default
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_COPIES = aten._to_copy.default, aten.clone.default
_UNTAGGED = *_COPIES, aten.masked_fill.Scalar  # They are elementwise too.
_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE


@torch.library.custom_op("ptxgym::softmax_statistics", mutates_args=())
def softmax_statistics(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis: the largest, and the sum of the exponentials about it."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest = logits.amax(-1, keepdim=True)
    return largest.contiguous(), (logits - largest).exp().sum(-1, keepdim=True).contiguous()


@torch.library.custom_op("ptxgym::probabilities", mutates_args=())
def probabilities(logits: Tensor, largest: Tensor, total: Tensor, dtype: torch.dtype) -> Tensor:
    return ((logits - largest).exp() / total).to(dtype).contiguous()


@torch.library.custom_op("ptxgym::seed", mutates_args=())
def seed(like: Tensor, name: str) -> Tensor:
    """`like` gives its device. The name keeps two draws from being merged."""
    return FUNCTIONS["seed"](like.device)


@torch.library.custom_op("ptxgym::kept", mutates_args=())
def kept(like: Tensor, seed: Tensor, rate: float) -> Tensor:
    """The mask that a compiled dropout draws from this seed."""
    return torch.empty_like(like, dtype=torch.bool).copy_(
        philox.uniform(seed, like.shape) < 1 - rate
    )


softmax_statistics.register_fake(softmax_statistics._init_fn)
probabilities.register_fake(probabilities._init_fn)
seed.register_fake(lambda like, _: like.new_empty((), dtype=torch.int64))
kept.register_fake(lambda like, *_: torch.empty_like(like, dtype=torch.bool))


def _value(node: Any) -> Any:
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) else value


def _is_as_large(node: Node, like: Node) -> Any:
    value = _value(node)
    return isinstance(value, Tensor) and statically_known_true(
        value.numel() == _value(like).numel()
    )


def _is_dropout(node: Any) -> bool:
    return node.target is aten.native_dropout.default and node.args[2] is not False


def _keeps_order(node: Any) -> bool:
    """Whether each element stays where it was in memory, at most multiplied or rounded."""
    if node.target is operator.getitem:
        return node.args[1] == 0 and _is_dropout(node.args[0])
    if node.target in (*_COPIES, aten.native_dropout_backward.default) or _is_dropout(node):
        value, given = _value(node), _value(node.args[0])
        return value.dtype in _FLOATS and value.stride() == given.stride()
    return is_view(node) and _is_as_large(node, node.args[0])


def _is_narrow(matmul: Node, axis: int) -> bool:
    """Whether attention's kernels take heads as wide as its second operand is along an axis.

    A width that varies counts as what it is in this call.
    """
    operand = _value(matmul.args[-1])
    width = operand.shape[axis]
    width = width if isinstance(width, int) else width.node.hint
    return width is not None and width <= WIDEST_HEAD and fits(operand, width, width, trains=True)


def _scores_behind(logits: Node) -> list[Node]:
    """The matmul that the logits come from, element by element, and all that lies between."""
    known: dict[Node, bool] = {}

    def leads_to_matmul(node: Node) -> bool:
        if node not in known and _is_as_large(node, logits):
            if node.target in _MATMULS:
                known[node] = _is_narrow(node, -2)
            elif has_tag(node, torch.Tag.pointwise) or is_view(node) or node.target in _UNTAGGED:
                known[node] = any([*map(leads_to_matmul, node.all_input_nodes)])
        return known.get(node, False)

    leads_to_matmul(logits)
    nodes = [node for node, leads in known.items() if leads]
    return nodes if sum(node.target in _MATMULS for node in nodes) == 1 else []


def forward_nodes(module: GraphModule) -> set[Node]:
    """Those that the forward pass's own results need."""
    backward: set[Node] = set()
    for node in module.graph.nodes:
        is_tangent = node.op == "placeholder" and "tangents" in node.name
        is_tagged = node.meta.get("partitioner_tag") == "is_backward"
        if is_tangent or is_tagged or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    return set(module.graph.nodes) - backward


def _behind_views(node: Any) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def _sums_rows(matmul: Node, side: int, keys: Any) -> Any:
    """Whether it sums along the rows of probabilities, which are its operand on one side."""
    rows = _value(matmul.args[side]).mT if side else _value(matmul.args[side])
    is_narrow = side or _is_narrow(matmul, -1)
    return is_narrow and rows.is_contiguous() and statically_known_true(rows.shape[-1] == keys)


def _is_gradient(node: Node, matmul: Node, side: int) -> bool:
    """Whether it multiplies by the matmul's other operand, as the gradient of that side does."""
    if node.target is not matmul.target:
        return False
    other, own = (_behind_views(x.args[1 - side]) for x in (node, matmul))
    return other is own and own is not _behind_views(matmul.args[side])


class _Rewrite:
    def __init__(self, module: GraphModule) -> None:
        self._graph, self._forward = module.graph, forward_nodes(module)
        self._mode: Any = detect_fake_mode([node.meta.get("val") for node in module.graph.nodes])

    def _adder(self, like: Node) -> Callable[..., Node]:
        """It adds nodes before this one, as a part of the same operation."""

        def add(target: Any, *args: Any, **kwargs: Any) -> Node:
            with self._graph.inserting_before(like):
                node = self._graph.call_function(target, args, kwargs)
            with self._mode:
                value = target(*map_arg(args, lambda x: x.meta["val"]), **kwargs)
            node.meta = like.meta | {"val": value}
            node.meta.pop("tensor_meta", None)
            return node

        return add

    def _path_to_matmul(self, softmax: Node) -> list[Node]:
        """If nothing else in the forward pass needs the probabilities. The matmul comes last."""
        path = [softmax]
        while path[-1].target not in _MATMULS[:2]:
            users = [user for user in path[-1].users if self._feeds_forward(user)]
            if len(users) != 1 or not (_keeps_order(users[0]) or users[0].target in _MATMULS[:2]):
                return []
            path += users
        return path

    def _feeds_forward(self, node: Node) -> bool:
        """An alias that was made only to be saved does not, nor does a dropout's mask."""
        if node.op == "output" or node not in self._forward:
            return node.op == "output"
        if isinstance(node.meta.get("val"), torch.SymInt):
            return False
        if is_view(node) or node.target is operator.getitem:
            return any(map(self._feeds_forward, node.users))
        return True

    def apply(self, backward: Any) -> None:
        gradient, saved, dim, _ = backward.args
        softmax: Any = _behind_views(saved)
        if softmax.target is not aten._softmax.default:
            return
        logits, shape = softmax.args[0], _value(softmax).shape
        if not shape or dim % len(shape) != len(shape) - 1:
            return
        scores, path, slopes = _scores_behind(logits), self._path_to_matmul(softmax), gradient
        while _keeps_order(slopes):
            slopes = slopes.args[0]
        if not scores or not path or not _value(softmax).is_contiguous():
            return
        side = path[-1].args.index(path[-2])
        if not _sums_rows(path[-1], side, shape[-1]) or not _is_gradient(slopes, path[-1], side):
            return
        largest, recomputed = self._split_softmax(softmax)
        # With few keys the gradients cancel, and a 16-bit result's rounding would show in the rest.
        if _value(path[-1]).element_size() > 2 or not statically_known_true(shape[-1] <= FEW_KEYS):
            self._with_mean_from_result(backward, largest, path[-1], slopes.args[side], side)
        else:  # A checkpoint may then never compute the result again, which gives the statistics.
            (statistics,) = largest.all_input_nodes
            for node in (statistics, *statistics.users):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for node in (x for x in path[1:-1] if x.target is not operator.getitem):
            recomputed += self.seeded(node) if _is_dropout(node) else [node]
        for node in (*scores, *recomputed):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            node.meta.setdefault("ac_graph_id", 0)

    def _split_softmax(self, softmax: Node) -> tuple[Node, list[Node]]:
        """Gives the largest logits, and the nodes that now stand for the probabilities."""
        add, logits = self._adder(softmax), softmax.args[0]
        statistics = add(torch.ops.ptxgym.softmax_statistics.default, logits)
        largest, total = (add(operator.getitem, statistics, number) for number in range(2))
        dtype = _value(softmax).dtype
        shares = add(torch.ops.ptxgym.probabilities.default, logits, largest, total, dtype)
        softmax.replace_all_uses_with(shares)
        self._graph.erase_node(softmax)
        return largest, [shares]

    def _with_mean_from_result(
        self, backward: Node, largest: Node, result: Node, result_gradient: Node, side: int
    ) -> None:
        """A row's sum of probabilities times their gradients is the same sum for the result."""
        add, (gradient, shares, *_) = self._adder(backward), backward.args
        wide = _value(largest).dtype

        def widened(node: Any) -> Node:
            return add(aten._to_copy.default, node, dtype=wide)

        terms = add(aten.mul.Tensor, widened(result), widened(result_gradient))
        sizes = [
            size if isinstance(size, int) else add(aten.sym_size.int, largest, axis)
            for axis, size in enumerate(_value(largest).shape)
        ]
        mean = add(aten.view.default, add(aten.sum.dim_IntList, terms, [-1 - side]), sizes)
        slopes = add(
            aten.mul.Tensor, widened(shares), add(aten.sub.Tensor, widened(gradient), mean)
        )
        backward.replace_all_uses_with(
            add(aten._to_copy.default, slopes, dtype=_value(backward).dtype)
        )
        self._graph.erase_node(backward)

    def seeded(self, dropout: Any) -> list[Node]:
        """Gives the nodes that replace it. They draw its mask from a seed, which is saved."""
        add, (x, rate, _) = self._adder(dropout), dropout.args
        drawn = add(torch.ops.ptxgym.seed.default, x, dropout.name)
        drawn.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        mask = add(torch.ops.ptxgym.kept.default, x, drawn, rate)
        gain = 1 / (1 - rate) if rate < 1 else 0.0
        result = add(aten.native_dropout_backward.default, x, mask, gain)
        for part in [*dropout.users]:
            part.replace_all_uses_with(mask if part.args[1] else result)
            self._graph.erase_node(part)
        self._graph.erase_node(dropout)
        return [mask, result]


def _draws_again(node: Node) -> bool:
    """Whether it draws random numbers within a checkpoint."""
    is_random = has_tag(node, torch.Tag.nondeterministic_seeded)
    return is_random and node.meta.get("recompute") in _RECOMPUTED


def recompute_scores(module: GraphModule) -> None:
    """Changes a joint graph, before it is partitioned.

    A checkpoint saves its dropouts' seeds too. PyTorch would save its generator's state for those,
    which no kernel can draw from.
    """
    nodes = module.graph.find_nodes(op="call_function", target=aten._softmax_backward_data.default)
    if not nodes and not any(map(_draws_again, module.graph.nodes)):
        return
    rewrite = _Rewrite(module)
    for node in nodes:
        rewrite.apply(node)
    for node in [*filter(_draws_again, module.graph.nodes)]:
        if _is_dropout(node):
            rewrite.seeded(node)
        elif not _value(node).ndim:  # such as the seed of `scaled_dot_product_attention`
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    module.recompile()
