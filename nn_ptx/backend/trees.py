"""Finds and copies the tensors in whatever a function takes or gives."""

import copy
import dataclasses
import enum
import functools
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_LEAVES = (Tensor, type, types.ModuleType, types.FunctionType, enum.Enum, torch.Size)
_WHOLE_BYTES = 64 << 20  # Of a larger storage, only the part that tensors use is copied.
_ALIGNMENT = 16


def _children(x: Any) -> dict[str, Any] | None:
    """Returns the children by how a path spells them, or None for a leaf."""
    if isinstance(x, _LEAVES):
        return None
    if isinstance(x, Mapping):
        return {f"[{key!r}]": value for key, value in x.items()}
    if isinstance(x, list | tuple | deque):
        return {f"[{n}]": item for n, item in enumerate(x)}
    if isinstance(x, types.MethodType):
        return {".__self__": x.__self__}
    if isinstance(x, functools.partial):
        return {".func": x.func, ".args": x.args, ".keywords": x.keywords}
    names = [*getattr(x, "__dict__", ()), *getattr(x, "__slots__", ())]
    if dataclasses.is_dataclass(x):
        names += [field.name for field in dataclasses.fields(x)]
    children = {f".{name}": getattr(x, name) for name in names if hasattr(x, name)}
    if isinstance(x, torch.nn.Module):
        for table in ("_parameters", "_buffers", "_modules"):
            children |= {f".{name}": y for name, y in children.pop(f".{table}").items()}
    return children or None


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """Finds the leaves of containers, modules and objects, by paths such as `[0].logits`."""
    seen: dict[int, Any] = {}

    def walk(x: Any, path: str) -> Iterator[tuple[str, Any]]:
        if (children := _children(x)) is None:
            yield path, x
        elif id(x) not in seen:
            seen[id(x)] = x  # Objects may refer to each other.
            for name, child in children.items():
                yield from walk(child, path + name)
            del seen[id(x)]

    return dict(walk(tree, path))


def tensors_in(tree: Any, path: str = "") -> dict[str, Tensor]:
    return {name: x for name, x in leaves(tree, path).items() if isinstance(x, Tensor)}


def storage_size(x: Tensor) -> int:
    """Counts the elements of storage from the tensor's first element to its last."""
    reach = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return reach + 1 if x.numel() else 0


def flattened(x: Tensor) -> Tensor:
    """Returns a flat view of the storage from the tensor's first element to its last."""
    return x.detach().as_strided([storage_size(x)], [1])


def whole_storage(x: Tensor) -> Tensor:
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def tensor_at(
    address: int, size: int, device: torch.device, dtype: torch.dtype, *layout: Sequence[int]
) -> Tensor:
    """Makes a tensor with a shape and strides on existing memory, which it does not keep alive."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)  # pyright: ignore[reportAttributeAccessIssue]
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, *layout)


def is_plain(x: Any) -> bool:
    """Whether it is a tensor whose elements lie in its storage, by its strides."""
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
        return False
    return not (x.is_neg() or x.is_conj() or x._is_zerotensor() or x.is_quantized or x.is_meta)


def _copied_together(sharing: list[Tensor]) -> Iterator[Tensor]:
    storage = sharing[0].untyped_storage()
    starts = [int(x.storage_offset()) * x.element_size() for x in sharing]
    first, last = 0, storage.nbytes()
    if last > _WHOLE_BYTES:
        first = min(starts) // _ALIGNMENT * _ALIGNMENT
        last = max(at + flattened(x).nbytes for at, x in zip(starts, sharing, strict=True))
    memory = sharing[0].new_empty(0, dtype=torch.uint8).set_(storage)[first:last].clone()
    # AOTAutograd needs tensors that overlap to be views of one base.
    bases = {x.dtype: x.new_empty(0).set_(memory.untyped_storage()) for x in sharing}
    for start, x in zip(starts, sharing, strict=True):
        view = bases[x.dtype].as_strided(x.shape, x.stride(), (start - first) // x.element_size())
        yield view if sharing[1:] and not x.requires_grad else view.detach()


def _tensor_copies(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """The keys are the ids of the originals."""
    tensors = [*tensors]
    by_storage = defaultdict[int, list[Tensor]](list)
    made = {}
    for x in tensors:
        if is_plain(x):
            by_storage[x.untyped_storage()._cdata].append(x)
        else:
            made[id(x)] = x.detach().clone()
    for sharing in by_storage.values():
        made |= zip(map(id, sharing), _copied_together(sharing), strict=True)
    for x in tensors:
        if isinstance(x, torch.nn.Parameter):
            made[id(x)] = torch.nn.Parameter(made[id(x)], x.requires_grad)
        vars(made[id(x)].requires_grad_(x.requires_grad)).update(vars(x))
    return made


def copies(tree: Any) -> Any:
    """A deep copy whose tensors have the same strides, gaps, alignment and overlaps."""
    known = {id(x): x for x in leaves(tree).values()}
    tensors = (x for x in known.values() if isinstance(x, Tensor))
    # What cannot be looked into, such as a lock, is shared. What is merely empty is not.
    shared = {key: x for key, x in known.items() if not hasattr(x, "__dict__")}
    return copy.deepcopy(tree, shared | _tensor_copies(tensors))
