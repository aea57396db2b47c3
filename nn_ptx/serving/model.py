"""An exported model on a device."""

import functools
import os
import re
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...compiler.executable.formulas import Symbols, evaluator
from ...compiler.executable.loading import graph_of, loaded, unload_unused
from ...compiler.executable.runner import Runner
from ...compiler.graph.types import U8, Type
from ...runtime import Device, DeviceError, open_device, prepared
from .arrays import arguments_of, given, taken
from .host import DeviceHost, Tensor
from .saved import SavedModel

_REMEMBERED_SHAPES = 512
_MOST_SHOWN = 200  # characters. A list in place of an array has a name for each element.
_CLUSTER = re.compile(r"\.reqnctapercluster (\d+)")
_TARGET = re.compile(r"\.target sm_(\d+)(a?)")


def _lacks(saved: SavedModel, device: Device) -> str:
    """What the kernels need and the device does not have, if anything."""
    for arch, is_only in {found.groups() for found in map(_TARGET.search, saved.texts) if found}:
        if int(arch) > device.arch or is_only and int(arch) != device.arch:
            return f"sm_{arch}" if is_only else f"sm_{arch} or later"
    if saved.shared_bytes > device.max_shared:
        return f"{saved.shared_bytes:,} bytes of shared memory"
    needed = max((int(x) for ptx in saved.texts for x in _CLUSTER.findall(ptx)), default=1)
    if needed > 1 and device.is_gpu and needed > prepared.card_at(device.location).largest_cluster:
        return f"clusters of {needed} blocks"
    return ""


def _filled(skeleton: Any, results: list[Any]) -> Any:
    if isinstance(skeleton, dict):
        return {key: _filled(item, results) for key, item in skeleton.items()}
    if isinstance(skeleton, list):
        return tuple(_filled(item, results) for item in skeleton)
    return results[skeleton]


class LoadedModel:
    """Call it as the model was called when it was exported. `load` gives one."""

    def __init__(self, saved: SavedModel, device: Device) -> None:
        self.device = device
        """that it runs on"""
        self._saved, self._interface = saved, saved.interface
        self._host = DeviceHost(device)
        if device.is_gpu:
            card = prepared.card_at(device.location)
            if card.arch == saved.origin.arch and card.driver >= saved.origin.driver:
                card.assembled |= zip(saved.texts, saved.machine_code, strict=True)
        weights = map(device.to_device, saved.weights)
        self._weights = [Tensor(x.pointer, x.shape, U8, x) for x in weights]
        saved.weights.clear()
        self._arrays = [x for x in self._interface.inputs if x.type]
        self._shapes = evaluator(("tuple", *(x.shape for x in self._arrays)))
        self._runner = functools.cache(self._new_runner)
        self._runner_for = functools.lru_cache(_REMEMBERED_SHAPES)(self._chosen_runner)

    def _new_runner(self, number: int) -> Runner:
        program = self._saved.program(number, self.device.location)
        make_graph = graph_of if self.device.is_gpu else None
        launches = loaded(program.kernels)
        unload_unused(program.kernels)
        return Runner(program, self._host, launches, make_graph)

    def _chosen_runner(self, sizes: Symbols, shapes: tuple[Any, ...]) -> Callable[..., Any]:
        interface = self._interface
        for array, shape, wanted in zip(self._arrays, shapes, self._shapes(sizes), strict=True):
            if shape != wanted:
                raise ValueError(f"{array.name} has the shape {list(shape)}, not {list(wanted)}")
        for reading, size, ends in zip(
            interface.readings, sizes, interface.allowed.ranges, strict=True
        ):
            if not ends[0] <= size <= ends[1]:
                low, high, actual = (reading.scale * x + reading.shift for x in (*ends, size))
                axis = f"axis {reading.axis} of {self._arrays[reading.input].name}"
                raise ValueError(f"{axis} is {actual} long, and was exported for {low} to {high}")
        if evaluator(interface.allowed.condition)(sizes):
            for number, coverage in enumerate(interface.programs):
                if coverage.spans(sizes) and evaluator(coverage.condition)(sizes):
                    return self._runner(number)
        raise ValueError(f"it was not exported for the shapes {[*map(list, shapes)]}")

    def _tensors(self, arguments: dict[str, Any]) -> tuple[list[Tensor], bool]:
        """Checks and converts the arguments, and says whether the results stay on the device."""
        names = [x.name for x in self._interface.inputs]
        if arguments.keys() != set(names):
            found = textwrap.shorten(", ".join(arguments), _MOST_SHOWN) or "nothing"
            raise TypeError(f"it takes {', '.join(names)}, not {found}")
        tensors, stays = [], False
        for name, type, shape, constant in self._interface.inputs:
            if not type:
                if (
                    arguments[name].__class__ is not constant.__class__
                    or arguments[name] != constant
                ):
                    raise ValueError(f"{name} must be {constant!r}, as when it was exported")
                continue
            tensor, is_here = taken(arguments[name], name, Type[type], self.device, self._host)
            assert isinstance(shape, tuple)
            if len(tensor.shape) != (rank := len(shape) - 1):
                raise ValueError(
                    f"{name} has the shape {list(tensor.shape)}, and needs {rank} axes"
                )
            tensors.append(tensor)
            stays |= is_here
        return tensors, stays

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """NumPy arrays give NumPy arrays. If an input is on the device, the results stay there."""
        tensors, stays = self._tensors(arguments_of(args, kwargs))
        sizes = tuple([reading.of(tensors) for reading in self._interface.readings])
        run = self._runner_for(sizes, tuple([x.shape for x in tensors]))
        inputs: list[Any] = [*self._weights, sizes] if sizes else [*self._weights]
        inputs[self._interface.first_input : self._interface.first_input] = tensors
        results = run(inputs)
        results = [given(x, self.device, stays) if type(x) is Tensor else x for x in results]
        return _filled(self._interface.results, results)


def load(path: str | os.PathLike[str], device: str | Device = "auto") -> LoadedModel:
    """Reads a file from `export`. It imports no PyTorch, and compiles nothing on the same card."""
    with ThreadPoolExecutor(1) as pool:  # Starting the driver takes as long as reading.
        reading = pool.submit(SavedModel, Path(path))
        opened = open_device(device)
        saved = reading.result()
    if lacking := _lacks(saved, opened):
        cause = (
            f"was exported on {saved.origin.name}, and needs {lacking}, which {opened.name} lacks"
        )
        raise DeviceError(f"{path} {cause}: export it again there")
    return LoadedModel(saved, opened)
