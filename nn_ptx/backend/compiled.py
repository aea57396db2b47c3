"""A graph of AOTAutograd's as a callable. Kernels are made on the first call with each layout."""

import dataclasses
import functools
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor
from torch._C._autograd import _get_current_graph_task_keep_graph, _top_saved_tensors_default_hooks
from torch._C._dynamo.guards import TensorGuards
from torch._inductor.codecache import output_code_log

from . import settings
from .accuracy import CallCheck, WrongResultError
from .blaming import blamed
from .bucketed import Bucketed
from .caching import Cacheable
from .options import Options, UnverifiedWarning
from .programs import Program, program_for
from .progress import stage
from .running.host import materialised
from .sizes.buckets import Buckets
from .sizes.interpreting import Bucket
from .traced import Traced
from .tracing.overlaps import overlapping
from .tracing.storages import storage_and_layout
from .tracing.tracer import Layout
from .trees import copies, is_plain
from .versions import naming_versions

Listener = Callable[[Program, Sequence[Any]], None]
listeners: list[Listener] = []  # Each hears of every call, with its inputs.
_saved_tensor_hooks = functools.partial(_top_saved_tensors_default_hooks, True)
_guard_of = functools.partial(TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
_MOST_LAYOUTS = 512  # that a graph remembers


@dataclasses.dataclass
class SavedTensors:
    """What a forward pass and its backward pass know of the tensors between them."""

    donated: Sequence[int] = ()  # the inputs that the backward pass may overwrite
    were_hooked: bool = False  # Then the user's hooks may hold them, on any stream.

    @property
    def may_be_needed_again(self) -> bool:
        return self.were_hooked or _get_current_graph_task_keep_graph()


class Compiled(Cacheable):
    """A callable graph. It checks the inputs' layouts in each call, unless they are `guarded`."""

    def __init__(
        self,
        traced: Traced,
        options: Options,
        guarded: bool = False,
        saved: SavedTensors | None = None,
        is_backward: bool = False,
        writes: Sequence[bool] = (),
    ) -> None:
        super().__init__(writes)
        self._arguments = traced, options, guarded, saved, is_backward, writes
        self._traced, self._options, self._is_backward = traced, options, is_backward
        self._saves = None if is_backward else saved
        self._restores = saved if is_backward else None
        self._bucketed = Bucketed(Buckets(traced.symbolic)) if traced.symbolic else None
        self._guarded = guarded and traced.has_known_layouts
        self._guard: Any = None  # It is made in the first call.
        self._known: dict[Any, tuple[Program, Callable[..., Any]]] = {}

    def __reduce__(self) -> Any:
        return Compiled, self._arguments

    def with_options(self, options: Options) -> "Compiled":
        """The same trace, planned anew."""
        traced, _, *rest = self._arguments
        return Compiled(traced, options, *rest)  # pyright: ignore[reportArgumentType]

    def __copy__(self) -> Self:
        return self

    def prepare_for_serialization(self) -> None:
        pass

    def __call__(self, inputs: list[Any]) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.unguarded_writes:
            _refuse_overlaps(inputs, self.unguarded_writes)
        inputs += self._traced.constants
        guard = self._guarded or self._passed_guard(inputs)
        addresses = self._addresses(inputs) if guard else None
        # Dynamo's guards let a tensor through that is zero in name only, and has no address.
        if addresses is not None and all(addresses):
            layouts = math.gcd(16, *addresses) == 16 or bytes([x % 16 == 0 for x in addresses])
        else:
            addresses, layouts = None, self._layouts(inputs)
        sizes = None
        if self._bucketed:
            inputs.append(sizes := self._bucketed.buckets.read(inputs))
            addresses = addresses and [*addresses, 0]
        mode = settings.current_values(), self._restores and self._restores.may_be_needed_again
        key = layouts, sizes, (*mode, guard)
        program, run = self._known.get(key) or self._first_call(key, inputs)
        for listener in listeners:
            listener(program, inputs)
        if self._saves and _saved_tensor_hooks():
            self._saves.were_hooked = True
        return run(inputs, addresses)

    def _passed_guard(self, inputs: list[Any]) -> object:
        """Returns a guard of the first call's layouts, if the inputs still have them.

        A backward pass has hundreds of inputs, and Python would take a millisecond to read them.
        """
        if self._guard is None:
            is_static = self._is_backward and not self._bucketed and not self._traced.in_storages
            self._guard = is_static and all(map(is_plain, inputs)) and _guard_of(*inputs)
        guard = self._guard
        return guard if guard and guard.check(*inputs) else False

    def _addresses(self, inputs: list[Any]) -> list[int]:
        """Returns the inputs' addresses. An integer gets 16, so that it counts as aligned."""
        if not self._bucketed:
            return [*map(Tensor.data_ptr, inputs)]
        return [16 if type(x) is int else x.data_ptr() for x in inputs]

    def _layouts(self, inputs: list[Any]) -> tuple[Any, ...]:
        """Returns the inputs' signatures, after converting them in place to what kernels read."""
        inputs[:] = [materialised(x) if isinstance(x, Tensor) else x for x in inputs]
        for n in self._traced.in_storages:
            inputs[n], layout = storage_and_layout(inputs[n])
            inputs.append(layout)
        return tuple([_signature(x) for x in inputs])

    def _described(self, inputs: list[Any]) -> list[Any]:
        described = [
            Layout.of(x, x.data_ptr() % 16 == 0) if isinstance(x, Tensor) else x for x in inputs
        ]
        if self._restores and not self._restores.may_be_needed_again:
            owners = Counter(x.untyped_storage()._cdata for x in inputs if isinstance(x, Tensor))
            for n in self._restores.donated:
                if isinstance(x := inputs[n], Tensor) and owners[x.untyped_storage()._cdata] == 1:
                    described[n] = described[n]._replace(is_donated=True)
        return described

    def _loaded(
        self, inputs: list[Any], described: list[Any], bucket: Bucket | None = None
    ) -> tuple[Program, Callable[..., Any]]:
        start = time.perf_counter()
        options, listing = self._options, self._traced.listing
        with stage("planning"):
            program = program_for(listing, described, options, inputs, bucket)
        program.sources, program.is_backward = listing.sources, self._is_backward
        self._options.report(program.fallbacks)
        output_code_log.debug("%s", program)
        with stage(f"assembling {len(program.kernels)} kernels"):
            run = program.load(replays=options.graphs)
        if any(
            isinstance(x, Layout) and x.device.type == "cpu" and not x.aligned for x in described
        ):
            run = functools.partial(_on_whole_elements, run, program.executable.changed_inputs)
        program.compile_seconds = time.perf_counter() - start
        return program, run

    @naming_versions()
    def _first_call(self, key: Any, inputs: list[Any]) -> tuple[Program, Callable[..., Any]]:
        """Finds or compiles the program for layouts and sizes that no earlier call has had."""
        bucketed = self._bucketed
        found = bucketed and bucketed.program(key, inputs, self._described, self._loaded)
        program, run = found or self._loaded(inputs, self._described(inputs))
        if self._options.verify:
            self._verify(program, run, inputs)
        if len(self._known) >= _MOST_LAYOUTS:
            self._known.pop(next(iter(self._known)), None)
        self._known[key] = program, run
        return program, run

    def _verify(self, program: Program, run: Callable[..., Any], inputs: list[Any]) -> None:
        listing, atol = self._traced.listing, self._options.atol
        may_repeat = not listing.has_collectives  # All ranks must run one equally often.
        with settings.without_modes(), stage("verifying"):
            check = CallCheck(listing.__call__, inputs, may_repeat=may_repeat)
            try:
                verdict = check(lambda *given: run(list(given)), atol)
            except WrongResultError as error:
                given = listing, inputs, self._described(inputs), self._options
                raise (blamed(error, program, *given) if may_repeat else error) from None
        if verdict.doubt:
            message = f"ptxgym's verify cannot tell whether a graph is right: {verdict.doubt}"
            warnings.warn(message, UnverifiedWarning, stacklevel=1)


def _refuse_overlaps(inputs: list[Any], written: Sequence[int]) -> None:
    if overlapping({n: x for n, x in enumerate(inputs) if is_plain(x)}, written):
        raise ValueError("a function from aot_compile writes to an input that overlaps another")


def _on_whole_elements(
    run: Callable[..., Any], changed: Sequence[int], inputs: list[Any], _: Any = None
) -> Any:
    """Weights that are mapped from a file may start at any byte, where no kernel can read them."""
    tensors = ((n, x) for n, x in enumerate(inputs) if isinstance(x, Tensor))
    moved = {n: (x, copies(x)) for n, x in tensors if x.data_ptr() % x.element_size()}
    for n, (_, copy) in moved.items():
        inputs[n] = copy
    results = run(inputs)
    for n in moved.keys() & changed:
        moved[n][0].detach().copy_(moved[n][1])
    return results


def _signature(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0
    return repr(x)
