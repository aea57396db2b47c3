"""The `torch.compile` backend against the best of eager PyTorch, Inductor and `max-autotune`."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...compiler import Policy
from ...nn_ptx.backend import accuracy, compile_graph
from ...nn_ptx.backend.explaining import floor_seconds, recording
from ...runtime import Device
from ...runtime.timing import HostEvent, Timer, Work
from ..cases.fusion import CASES, Case, unpacked
from ..harness.progress import Progress
from ..harness.racing import open_beside_torch, peak_bytes, race, relative_error, torch_at_its_best
from ..harness.results import row

_INDUCTORS = {"Inductor": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class _Converting(Policy):
    def dequantises(self) -> bool:
        return False


_VARIANTS = {"mish/atol": {"atol": 1e-3}, "int4-gemv/no-routine": {"agent": _Converting}}
_PACKED, _HOST_TIME = "int4-gemv/packed", "small-call/host-time"
Works = dict[str, Work]


def _packed_int4(x: Tensor, words: Tensor, scales: Tensor) -> Works:
    """PyTorch's own product, whose weights are laid out for it beforehand."""
    fields = unpacked(words).to(torch.uint8)
    weights = torch.ops.aten._convert_weight_to_int4pack(fields[:, ::2] << 4 | fields[:, 1::2], 8)
    pairs = torch.stack([scales.T, torch.zeros_like(scales.T)], -1)
    return {"packed int4": lambda: torch.ops.aten._weight_int4pack_mm(x[None], weights, 128, pairs)}


def _rows(device: Device) -> dict[str, functools.partial[dict[str, Any]]]:
    found = {x: functools.partial(compare, device, x, case) for x, case in CASES.items()}
    for name, options in _VARIANTS.items():
        if case := CASES.get(name.partition("/")[0]):
            found[name] = functools.partial(compare, device, name, case, **options)
    if device.is_gpu and (case := CASES.get("int4-gemv")):
        found[_PACKED] = functools.partial(compare, device, _PACKED, case, _packed_int4)
    if device.is_gpu:
        found[_HOST_TIME] = functools.partial(_host_time, device)
    return found


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device = open_beside_torch(device_name)
    progress = Progress(rows := _rows(device), device.name)
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())  # so that compiling is cold
        stack.enter_context(mock.patch.dict(os.environ, PTXGYM_CACHE=cache))
        stack.enter_context(torch_at_its_best())
        for name in progress.pending:
            progress.add(name, rows[name]())
    return progress.finish()[:2]


def _ways(
    device: Device, function: Callable[..., Any], **options: Any
) -> dict[str, Callable[..., Any]]:
    """Inductor is a peer only on a GPU."""
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, function, dynamic=False, fullgraph=True)
    ours = compiled(backend=compile_graph, options={"strict": True, **options})
    by_rule = compiled(backend=compile_graph, options={"strict": True, "agent": "rule"})
    ways = {"ours": ours, "eager": function} | ({} if options else {"rule": by_rule})
    return ways | {name: compiled(mode=x) for name, x in _INDUCTORS.items() if device.is_gpu}


def _listed(results: Any) -> Sequence[Tensor]:
    return results if isinstance(results, tuple) else [results]


def compare(
    device: Device, name: str, case: Case, peers: Callable[..., Works] | None = None, **options: Any
) -> dict[str, Any]:
    function, inputs = case.function, case.inputs(device.location)
    ways = _ways(device, function, **options)
    works: Works = {x: functools.partial(way, *inputs) for x, way in ways.items()}
    works = {"ours": works["ours"], **peers(*inputs)} if peers else works
    with recording() as ran:
        ours = works["ours"]()
    exact = accuracy.in_float64(function, inputs)
    accuracy.check(ours, eager := function(*inputs), exact, options.get("atol", 0))
    if "rule" in works:
        accuracy.check(works["rule"](), eager, exact)
    error = max(map(relative_error, _listed(ours), _listed(exact)))
    size = sum(x.nbytes for x in (*inputs, *_listed(ours)))
    del ours, eager, exact
    times = race(device, {}, works)
    seconds, by_rule = times.pop("ours"), times.pop("rule", None)
    peer = min(times, key=times.__getitem__)
    kernels = ran[0][0].kernels
    products = sum(x.multiplications for x in kernels), max(x.precision for x in kernels)
    more = {
        "rule_seconds": by_rule,
        "rule_speedup": by_rule and times[peer] / by_rule,
        "share_of_floor": floor_seconds(device.location, size, *products) / seconds
        if device.is_gpu
        else None,
        "peak_bytes": peak_bytes(device, works["ours"]),
        "peer_peak_bytes": peak_bytes(device, works.get("Inductor", works[peer])),
        "compile_seconds": ran[0][0].compile_seconds,
    }
    return row(name, seconds, peer, times[peer], error, **more)


def _host_time(device: Device) -> dict[str, Any]:
    """Of a call whose one kernel is shorter than the host's work for it."""
    function, x = (lambda x: (x * 2).relu()), torch.randn(1024, device=device.location)
    ways = _ways(device, function)
    with recording() as ran:
        error = relative_error(ways["ours"](x), function(x.double()))
    timer = Timer(HostEvent, rounds=15, before_turn=device.synchronize, warm_up=0, calls=500)
    works = {name: functools.partial(ways[name], x) for name in ("ours", "Inductor")}
    ours, theirs = timer.in_turns(works).values()
    blank = "rule_seconds", "rule_speedup", "share_of_floor", "peak_bytes", "peer_peak_bytes"
    more = dict.fromkeys(blank) | {"compile_seconds": ran[0][0].compile_seconds}
    return row(_HOST_TIME, ours, "Inductor", theirs, error, **more)
