"""The programs of a graph whose sizes vary: one for each bucket that its calls have entered."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...compiler.executable.formulas import Symbols, evaluator
from . import settings
from .options import RecompileWarning
from .programs import Program
from .sizes.buckets import Buckets
from .sizes.interpreting import Bucket, PinError
from .sizes.symbolic import is_symbolic
from .tracing.tracer import Layout

_MOST_VARIANTS = 6  # of one bucket, for sizes that PyTorch's decompositions treat differently
_MOST_PROGRAMS = 256
_QUIET_VALUES = 8  # of a size that has to be compiled for each
Loaded = tuple[Program, Callable[..., Any]]


class _Variant(NamedTuple):
    loaded: Loaded
    holds: Callable[[Symbols], bool]


class Bucketed:
    def __init__(self, buckets: Buckets, may_grow: bool = False) -> None:
        """`may_grow` allows wider buckets on the CPU device. On a GPU they are always allowed."""
        self.buckets = buckets
        self._variants: dict[Any, list[_Variant]] = {}
        self._reason = ""  # why sizes were last made static
        self._pinned_values: set[Symbols] = set()
        values = (x for x in buckets.graph.inputs if hasattr(x, "device"))
        self._may_grow = may_grow or any(x.device.type == "cuda" for x in values)

    def _without_sizes(self, described: Sequence[Any]) -> list[Any]:
        kept = []
        for value, x in zip(self.buckets.graph.inputs, described, strict=False):
            if isinstance(x, Layout):
                kept.append(x._replace(shape=(), strides=()) if value.varies else x)
            else:
                kept.append(None if is_symbolic(value) else x)
        return [*kept, None]

    def _count_pinned(self, sizes: Symbols) -> None:
        if len(self._pinned_values) < _QUIET_VALUES:
            self._pinned_values.add(tuple(sizes[n] for n in self.buckets.pinned))
            if len(self._pinned_values) == _QUIET_VALUES:
                message = f"ptxgym compiles a graph again for each size, because of {self._reason}"
                warnings.warn(message, RecompileWarning, stacklevel=1)

    def program(
        self,
        key: tuple[Any, Symbols, Any],
        inputs: list[Any],
        describe: Callable[[list[Any]], list[Any]],
        load: Callable[[list[Any], list[Any], Bucket], Loaded],
    ) -> Loaded | None:
        """Finds or compiles the bucket's program. Returns None if the call needs a static one."""
        buckets = self.buckets
        layouts, sizes, mode = key
        if isinstance(layouts, tuple):  # Nothing has guarded them.
            if not buckets.are_as_announced(inputs, sizes):
                return None
            own = zip(buckets.graph.inputs, layouts, strict=True)
            layouts = tuple(_of_any_size(value, layout) for value, layout in own)
        while len(buckets.pinned) < len(sizes):
            self._count_pinned(sizes)
            ranges = buckets.ranges(sizes, self._may_grow and not settings.current().deterministic)
            if len(self._variants) >= _MOST_PROGRAMS:
                self._variants.pop(next(iter(self._variants)), None)
            variants = self._variants.setdefault((layouts, ranges, mode), [])
            try:
                for number in range(_MOST_VARIANTS):
                    if number == len(variants):
                        form = buckets.graph, buckets.fingerprint, buckets.symbols
                        described = self._without_sizes(describe(inputs))
                        loaded = load(inputs, described, Bucket(*form, ranges, sizes, number))
                        variants.append(_Variant(loaded, evaluator(loaded[0].condition)))
                    if variants[number].holds(sizes):
                        return variants[number].loaded
                return None
            except PinError as error:
                is_new = not buckets.pinned.issuperset(error.symbols)
                if not is_new or 0 in sizes or 1 in sizes:  # Other sizes may do better.
                    return None
                self._reason = str(error)
                buckets.pin(error.symbols)
        self._count_pinned(sizes)
        return None


def _of_any_size(value: Any, signature: Any) -> Any:
    """Removes the dynamic sizes from an input's signature, and keeps its type and alignment."""
    if is_symbolic(value):
        return None
    return signature[2:] if getattr(value, "varies", False) else signature
