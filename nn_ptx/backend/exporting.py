"""Compiles a model for every size that it may be given, and saves it for `nn_ptx.load`."""

import itertools
import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._functorch.aot_autograd import aot_function
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only, tree_unflatten

from ...compiler.executable.executable import HostCall
from ...compiler.executable.formulas import Symbols, evaluator
from ...files import check_writable
from ...runtime import prepared
from ...runtime.device import usable_cores
from ..serving.arrays import arguments_of
from ..serving.host import FUNCTIONS
from ..serving.saved import Coverage, Input, Interface, Origin, save
from .attention import traced_whole
from .bucketed import Bucketed
from .operations import TYPES
from .options import Options
from .pieces import fallbacks_in
from .programs import Program, program_for, target_of
from .progress import stage
from .sizes.buckets import Buckets, bucket_of
from .sizes.interpreting import Bucket
from .sizes.symbolic import formula_of, is_symbolic, plainest
from .traced import Traced
from .tracing.tracer import Layout
from .trees import flattened
from .versions import naming_versions

MOST_PROGRAMS = 256
_MOST_TRIED = 256  # sizes in one bucket, for which a program is sought
_CONSTANTS = bool | int | float | str | None


class _TracedError(Exception):
    """Carries AOTAutograd's graph out, before anything runs it."""


def _functional_graph(exported: ExportedProgram) -> tuple[GraphModule, list[Tensor]]:
    """It takes the tensors alone, and its results are dense copies. Also gives its examples."""
    examples = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    if any(is_symbolic(plainest(x)) for x in examples if not isinstance(x, Tensor)):
        raise ValueError("only the sizes of tensors can be dynamic, and no integer can")
    tensors = [x for x in examples if isinstance(x, Tensor)]

    def function(*given: Tensor) -> Any:
        own = iter(given)
        results = exported.graph_module(
            *(next(own) if isinstance(x, Tensor) else x for x in examples)
        )
        return tree_map_only(
            Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), results
        )

    def carry_out(gm: GraphModule, example_inputs: Any) -> Any:
        raise _TracedError(gm)

    try:
        with torch.no_grad(), traced_whole(is_strict=True):
            aot_function(function, carry_out, keep_inference_input_mutations=True)(*tensors)
    except _TracedError as error:
        return error.args[0], tensors
    raise AssertionError("AOTAutograd gave no graph")


def _weights_of(exported: ExportedProgram) -> list[Tensor]:
    held = {**exported.state_dict, **exported.constants}
    specs = (x for x in exported.graph_signature.input_specs if x.kind != InputKind.USER_INPUT)
    weights = [held.get(str(spec.target)) for spec in specs]
    if not all(type(x) in (Tensor, torch.nn.Parameter) and x.dtype in TYPES for x in weights):  # pyright: ignore
        raise ValueError("it holds something other than plain tensors of the types that compile")
    return weights  # pyright: ignore[reportReturnType]


def _skeleton(tree: Any, numbers: Iterator[int]) -> Any:
    """A structure of results as lists and dictionaries, in the order in which PyTorch takes it."""
    if tree.is_leaf():
        return next(numbers)
    items = [_skeleton(tree.child(n), numbers) for n in range(tree.num_children)]
    shown = tree_unflatten([0] * tree.num_leaves, tree)
    return dict(zip(map(str, shown), items, strict=True)) if isinstance(shown, Mapping) else items


def _stretches(low: int, high: int) -> Iterator[range]:
    """Of the buckets, the largest first."""
    while high >= low:
        start = max(bucket_of(high)[0], low)
        yield range(high, start - 1, -1)
        high = start - 1


def _tried_sizes(ranges: Sequence[tuple[int, int]]) -> Iterator[Symbols]:
    """A bucket may need several programs. Of a large one, these are its corners and a sample."""
    rng = random.Random(0)
    for cell in itertools.product(*itertools.starmap(_stretches, ranges)):
        if math.prod(map(len, cell)) <= _MOST_TRIED:
            yield from itertools.product(*cell)
        else:
            yield from itertools.product(*((own[0], own[-1]) for own in cell))
            yield from (tuple(map(rng.choice, cell)) for _ in range(_MOST_TRIED))


class _Exporter:
    def __init__(self, exported: ExportedProgram, options: Options) -> None:
        module, self.examples = _functional_graph(exported)
        options.report(fallbacks_in(module))
        self._exported, self._options = exported, options
        self._traced = Traced.of(module)
        self.weights = _weights_of(exported)
        symbolic = self._traced.symbolic
        if self._traced.in_storages or not self._traced.has_known_layouts:
            raise ValueError("it uses as_strided, or has sizes that its inputs do not show")
        self._buckets = Buckets(symbolic) if symbolic else None
        self.symbols = self._buckets.symbols if self._buckets else ()
        self.programs: list[tuple[Coverage, Program]] = []

    @property
    def constants(self) -> list[Tensor]:
        return self._traced.constants

    @property
    def readings(self) -> list[Any]:
        readings = self._buckets.readings if self._buckets else []
        return [x._replace(input=x.input - len(self.weights)) for x in readings]

    def allowed(self) -> Coverage:
        ranges = []
        for symbol, reading in zip(self.symbols, self.readings, strict=True):
            ends = self._exported.range_constraints.get(symbol)
            if ends is None or not float(ends.upper) < 1 << 62:
                axis = f"axis {reading.axis} of input {reading.input}"
                raise ValueError(f"{axis} needs a largest size, as in Dim('length', max=512)")
            ranges.append((max(int(ends.lower), 1), int(ends.upper)))
        fakes = detect_fake_mode(self.examples)
        guards = (plainest(x.expr) for x in fakes.shape_env.guards) if self.symbols else ()  # pyright: ignore
        known = (x for x in guards if is_symbolic(x) and x.free_symbols.issubset(self.symbols))
        return Coverage(ranges, ("all", *(formula_of(x, self.symbols) for x in known)))

    def _layouts(self, sizes: Symbols) -> list[Any]:
        def at(form: Sequence[Any]) -> Any:
            return evaluator(formula_of(tuple(map(plainest, form)), self.symbols))(sizes)

        given = self.examples[len(self.weights) :]
        inputs = [Layout(at(x.shape), at(x.stride()), x.dtype, x.device) for x in given]
        return [*map(Layout.of, self.weights), *inputs, *map(Layout.of, self.constants)]

    def _add(self, sizes: Symbols, described: list[Any], bucket: Bucket | None = None) -> Any:
        if len(self.programs) == MOST_PROGRAMS:
            raise ValueError(f"its dynamic shapes need more than {MOST_PROGRAMS} programs")
        with stage(f"planning program {len(self.programs) + 1}"):
            program = program_for(self._traced.listing, described, self._options, (), bucket)
        self._options.report(program.fallbacks)
        calls = {step.function for step in program.executable.steps if isinstance(step, HostCall)}
        if len(program.devices) > 1 or not calls.issubset(FUNCTIONS):
            raise ValueError(
                "its tensors must all be on one device, and its kernels the compiler's"
            )
        if any(n >= len(self.weights) for n in program.executable.changed_inputs):
            raise ValueError("it writes to one of its inputs")
        ranges: Any = bucket.ranges if bucket else [(size, size) for size in sizes]
        self.programs.append((Coverage(ranges, program.condition), program))
        return program, None

    def compile(self, allowed: Coverage) -> None:
        if not self._buckets:
            self._add((), self._layouts(()))
            return
        bucketed, holds = Bucketed(self._buckets, may_grow=True), evaluator(allowed.condition)
        for sizes in filter(holds, dict.fromkeys(_tried_sizes(allowed.ranges))):

            def described(_: Any, sizes: Symbols = sizes) -> list[Any]:
                return [*self._layouts(sizes), sizes]

            if not bucketed.program(
                (None, sizes, None), [], described, lambda _, *x, y=sizes: self._add(y, *x)
            ):
                self._add(sizes, described(()))
        self.programs.sort(key=lambda x: math.prod(high for _, high in x[0].ranges))


def _inputs_of(arguments: dict[str, Any], exporter: _Exporter) -> list[Input]:
    inputs, examples = [], iter(exporter.examples[len(exporter.weights) :])
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.dtype in TYPES:
            shape = formula_of(tuple(map(plainest, next(examples).shape)), exporter.symbols)
            inputs.append(Input(name, TYPES[x.dtype].name, shape))
        elif isinstance(x, _CONSTANTS):
            inputs.append(Input(name, constant=x))
        else:
            kind = getattr(x, "dtype", type(x).__name__)
            raise TypeError(
                f"{name} must be a tensor of a type that compiles, or a constant, not {kind}"
            )
    return inputs


def _machine_code(location: str, programs: Sequence[Program]) -> tuple[Origin, dict[str, bytes]]:
    if location == "cpu":
        return Origin("the CPU device", target_of(location).arch), {}
    card = prepared.card_at(location)
    texts = list({kernel.ptx: None for program in programs for kernel in program.kernels})
    with stage(f"assembling {len(texts)} kernels"), ThreadPoolExecutor(usable_cores()) as pool:
        code = dict(zip(texts, pool.map(card.machine_code, texts), strict=True))
    return Origin(torch.cuda.get_device_name(location), card.arch, card.driver), code


def _bytes_of(x: Tensor) -> np.ndarray:
    return flattened(x).cpu().view(torch.uint8).numpy()


@naming_versions()
def export(
    model: torch.nn.Module,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    agent: Any = "ppo",
    atol: float = 0.0,
) -> None:
    """Saves a model's forward pass for the device that it is on, in one file that `load` runs.

    `args`, `kwargs` and `dynamic_shapes` are as in `torch.export.export`. Each dynamic axis needs a
    `max`. An operator that would be left to PyTorch is an error.
    """
    options = Options(strict=True, agent=agent, atol=atol)
    check_writable(Path(path))
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of the model's arguments, not {type(args).__name__}")
    args, kwargs = tree_map_only(
        Tensor,
        lambda x: x.detach().clone(memory_format=torch.contiguous_format),
        (tuple(args), dict(kwargs or {})),
    )
    with stage("tracing"), torch.no_grad():
        exported = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)  # pyright: ignore[reportArgumentType]
        exporter = _Exporter(exported, options)
    inputs = _inputs_of(arguments_of(args, kwargs), exporter)  # pyright: ignore[reportArgumentType]
    exporter.compile(allowed := exporter.allowed())
    coverages, programs = zip(*exporter.programs, strict=True)
    results = _skeleton(exported.call_spec.out_spec, itertools.count())
    interface = Interface(
        len(exporter.weights), inputs, exporter.readings, allowed, results, coverages
    )
    weights = [_bytes_of(x) for x in (*exporter.weights, *exporter.constants)]
    executables = [program.executable for program in programs]
    save(
        Path(path),
        interface,
        executables,
        weights,
        *_machine_code(programs[0].devices[0], programs),
    )
