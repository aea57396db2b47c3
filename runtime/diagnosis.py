"""Tries each device and tool, for `ptxgym doctor`."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ..files import cache_folder
from ..grammar.ptx import PtxError
from .cuda import usable_gpus
from .errors import DeviceError, LaunchError
from .isolated import UNSHARED, Guarded, Isolated, is_unshared
from .opening import open_device
from .toolchain import find_tool

_PROBE = """.version 7.0
.target sm_60
.address_size 64
.entry count(.param .u64 total) {
    .reg .b64 %total;
    ld.param.u64 %total, [total];
    red.global.add.u32 [%total], 1;
}"""
_TOOLS = {"nvcc": "racing a task's baseline", "nvdisasm": "listing a timing loop's machine code"}


@dataclass(frozen=True)
class Finding:
    name: str
    works: bool
    detail: str


def _device(name: str) -> Finding:
    try:
        device = open_device(f"cuda:{usable_gpus()[0]}" if name == "cuda" else name)
        with closing(Isolated(device.location)) as worker:  # as a search would run it
            worker.load(_PROBE, "count")
            (total,) = worker.launch([Guarded(np.zeros(1, np.uint32))], 2, 50).arrays
        if total[0] != 100:
            raise LaunchError("a test kernel gave the wrong answer")
    except (DeviceError, LaunchError, PtxError, OSError, ImportError) as error:
        return Finding(name, False, str(error))
    if device.is_gpu:
        mode = f"; it {UNSHARED}" * is_unshared(device.location)
        return Finding(name, True, f"{device.name}, sm_{device.arch}{mode}")
    return Finding(
        name, True, f"{device.name}, {device.multiprocessors} threads; cache in {cache_folder()}"
    )


def examine() -> list[Finding]:
    findings = [_device("cpu"), _device("cuda")]
    for tool, use in _TOOLS.items():
        path = find_tool(tool)
        findings.append(
            Finding(
                tool, bool(path), path or f"needed only for {use}; it comes with the CUDA toolkit"
            )
        )
    return findings
