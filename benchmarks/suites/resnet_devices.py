"""The same PTX for ResNet-18 on one core, on all cores and on a GPU."""

import contextlib
import importlib
import time
from typing import Any

import torch

from ...nn_ptx import ResNet18
from ...nn_ptx.resnet import Pass
from ...ptx_kernels.conv.algorithms import Choice
from ...runtime import Device, open_device
from ..harness.racing import checked_error, race
from ..harness.results import row
from ..peers.torch_networks import resnet18
from .resnet import TOLERANCES, in_float64

SAME_EVERYWHERE = Choice("implicit precomp gemm", "registers-32x32")
_POWER_SECONDS = 2


def _watts(device: Device, prepared: Pass) -> float | None:
    """The whole card's mean power while it replays the pass, from NVML's count of energy."""
    with contextlib.suppress(ImportError):
        nvml = importlib.import_module("pynvml")
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(device.location).uuid
            card, readings = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"), []
            for _ in range(2):  # The first round brings the card up to speed.
                end = time.perf_counter() + _POWER_SECONDS
                while time.perf_counter() < end:
                    device.time(prepared.replay, 20, 0)
                readings.append(
                    (nvml.nvmlDeviceGetTotalEnergyConsumption(card), time.perf_counter())
                )
            (before, start), (after, stop) = readings
            return (after - before) / 1000 / (stop - start)
    return None


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    devices = {"one core": open_device("cpu", threads=1), "all cores": open_device("cpu")}
    if (last := open_device(device_name or "auto")).is_gpu:
        devices["GPU"] = last
    model, x = resnet18(), torch.randn((1, 3, 224, 224), generator=torch.Generator().manual_seed(0))
    exact, rows = in_float64(model, x).detach(), []
    for name, device in devices.items():
        network = ResNet18(model.state_dict(), device, "fp32", SAME_EVERYWHERE)
        error = checked_error(name, torch.tensor(network(x)), exact, TOLERANCES["fp32"])
        prepared = network.prepare(tuple(x.shape))
        seconds = race(device, {name: prepared.launches}, {})[name]
        more = {"peak_bytes": network.weight_bytes + prepared.nbytes}
        more |= {"watts": _watts(device, prepared) if device.is_gpu else None}
        case = f"{name} ({device.multiprocessors})" if name == "all cores" else name
        rows.append(
            row(case, seconds, "one core", rows[0]["seconds"] if rows else seconds, error, **more)
        )
    return " and ".join(dict.fromkeys(device.name for device in devices.values())), rows
