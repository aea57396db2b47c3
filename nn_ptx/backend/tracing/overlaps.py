"""Traces a graph again when an input that it writes to overlaps another.

AOTAutograd moves every write to the graph's end. That is right only for the overlaps that it saw
while tracing, and Dynamo does not guard them.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from ..trees import is_plain, storage_size

Run = Callable[..., Any]
_REMEMBERED_ADDRESSES = 64  # An allocator soon repeats them.


def overlapping(tensors: dict[int, Tensor], written: Collection[int]) -> list[list[int]]:
    """The groups of inputs whose bytes interleave or overlap, and of which one is written to."""
    extents = [
        (x.data_ptr(), x.data_ptr() + storage_size(x) * x.element_size(), n)
        for n, x in tensors.items()
        if x.numel() and x.data_ptr()  # One whose memory has been freed overlaps nothing.
    ]
    groups, reached = list[list[int]](), 0
    for start, end, n in sorted(extents):
        if start >= reached:
            groups.append([])
        groups[-1].append(n)
        reached = max(reached, end)
    return [x for x in groups if len(x) > 1 and any(n in written for n in x)]


def _layout(x: Any) -> Any:
    return (x.shape, x.stride()) if isinstance(x, Tensor) else repr(x)


class ByOverlap:
    """Calls the version of a graph that was traced for the inputs' overlaps."""

    def __init__(
        self,
        first: Run,
        examples: Sequence[Any],
        written: Collection[int] | None,
        retrace: Callable[[Sequence[Any]], Run],
        by_pytorch: Run,
    ) -> None:
        """`first` was traced for the examples. `written` is None if it merged some of them."""
        self._tensors = [n for n, x in enumerate(examples) if is_plain(x)]
        self._others = [n for n, x in enumerate(examples) if not isinstance(x, Tensor)]
        self._written = set(self._tensors if written is None else written)
        self._first = None if written is None else first
        self._retrace, self._by_pytorch = retrace, by_pytorch
        self.serialize = getattr(first, "serialize", None)  # for `aot_compile`
        self._versions: dict[Any, Run] = {}
        self._apart: dict[tuple[Any, ...], None] = {}

    def __call__(self, *inputs: Any) -> Any:
        places = (
            *[inputs[n].data_ptr() for n in self._tensors],
            *[inputs[n] for n in self._others if isinstance(inputs[n], int)],  # dynamic sizes
        )
        if self._first and places in self._apart:
            return self._first(*inputs)
        groups = overlapping({n: inputs[n] for n in self._tensors}, self._written)
        if self._first and not groups:
            if len(self._apart) >= _REMEMBERED_ADDRESSES:
                self._apart = {}
            self._apart[places] = None
            return self._first(*inputs)
        return self._version(inputs, groups)(*inputs)

    def _version(self, inputs: Sequence[Any], groups: list[list[int]]) -> Run:
        def memory(n: int) -> Any:
            return inputs[n].untyped_storage()._cdata, inputs[n].dtype

        if any(len({*map(memory, group)}) > 1 for group in groups):
            return self._by_pytorch
        sharing: dict[Any, list[Any]] = {}
        for n in self._tensors:
            size = inputs[n].untyped_storage().nbytes()
            sharing.setdefault(memory(n), []).append((n, inputs[n].storage_offset(), size))
        key = *(tuple(x) for x in sharing.values() if len(x) > 1), *map(_layout, inputs)
        if key not in self._versions:
            self._versions[key] = self._retrace(inputs)
        return self._versions[key]
