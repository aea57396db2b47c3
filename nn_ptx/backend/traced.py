"""A graph of AOTAutograd's, in the form in which we keep it and PyTorch's cache stores it."""

import contextlib
import dataclasses
import io
import operator
import pickle
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import GraphModule

from .sizes.buckets import Buckets
from .sizes.symbolic import CannotPadError, SymbolicGraph, is_symbolic, plainest, symbolic_graph
from .tracing.listing import Listing
from .tracing.storages import pass_whole_storages


def _varies(x: Any) -> bool:
    """Whether an input is a number that varies, or has a size that does."""
    sizes = (*x.shape, *x.stride()) if isinstance(x, Tensor) and not x.is_nested else [x]
    return any(is_symbolic(plainest(size)) for size in sizes)


def _constants_as_inputs(module: GraphModule) -> list[Any]:
    graph, constants = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        constants.append(operator.attrgetter(str(node.target))(module))
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            given = graph.placeholder(f"constant_{len(constants)}")
        given.meta["val"] = constants[-1]
        node.replace_all_uses_with(given)
        graph.erase_node(node)
    return constants


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        is_operator = isinstance(x, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        return (_operator, (str(x),)) if is_operator else NotImplemented


@dataclasses.dataclass(frozen=True)
class Traced:
    """A call's inputs are followed by the constants, the storages' layouts, and the sizes."""

    listing: Listing
    constants: list[Any]
    in_storages: list[int]  # the inputs that are passed as their whole storages
    symbolic: SymbolicGraph | None  # if its sizes vary, and can be read from its inputs
    has_known_layouts: bool  # whether they follow from those sizes, if Dynamo guards them

    @classmethod
    def of(cls, module: GraphModule) -> "Traced":
        """Converts the module, which is changed in the process."""
        constants, in_storages = _constants_as_inputs(module), pass_whole_storages(module)
        inputs = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in inputs]
        symbolic = None
        is_known = all(isinstance(x, Tensor) and not _varies(x) for x in examples)
        if any(map(_varies, examples)) and not in_storages:
            with contextlib.suppress(CannotPadError):
                symbolic = Buckets(symbolic_graph(module)).graph
                is_known = all(isinstance(x, Tensor | SymInt) or type(x) is int for x in examples)
                with module.graph.inserting_after(inputs[-1]):
                    module.graph.placeholder("sizes")
        module.recompile()
        return cls(Listing(module), constants, in_storages, symbolic, is_known and not in_storages)

    def __reduce__(self) -> Any:
        """PyTorch's operators cannot be pickled as they are."""
        stream = io.BytesIO()
        _Pickler(stream).dump(vars(self))
        return _restored, (stream.getvalue(),)


def _restored(fields: bytes) -> Traced:
    """Unpickles a `Traced`. The bytes come from PyTorch's cache, and never from a file of ours."""
    return Traced(**pickle.loads(fields))
