"""One evaluation of the attention field, against `scaled_dot_product_attention`."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ...attention_sim import Dynamics, Field, random_points
from ...ptx_kernels.launching import Launches
from ...ptx_kernels.particles.motion import Stage, add_advance
from ...runtime import Device
from ...runtime.timing import Work
from ..harness.racing import checked_error, open_beside_torch, poison, race, relative_error
from ..harness.results import row

_CHECKED = 1 << 27  # pairs; more particles than that allows are checked on evenly spaced rows


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device = open_beside_torch(device_name)
    n = 32768 if device.is_gpu else 1024
    cases = [(n, 3), (n, 64), (n // 8, 1024)] + [(1 << 20, 3)] * device.is_gpu
    return device.name, [x for case in cases for x in _case(device, *case)]


def _peer(x: torch.Tensor, dtype: torch.dtype) -> Work:
    # The fused kernels need a multiple of eight coordinates, and without them it is far slower.
    padded = functional.pad(x, (0, -x.shape[-1] % 8)).to(dtype)[None]
    return lambda: functional.scaled_dot_product_attention(padded, padded, padded, scale=1.0)


def _case(device: Device, n: int, d: int) -> list[dict[str, Any]]:
    start = random_points(n, d, 1)
    points = device.to_device(start / np.linalg.norm(start, axis=-1, keepdims=True))
    field, ours, case = Field(Dynamics("sa", 1.0), points), Launches(), f"n{n}-d{d}"
    tangent, moved = device.zeros(points.shape), device.empty(points.shape)
    field.add(ours, points)
    add_advance(ours, Stage(0, 1, 0.01, 0), points, points, field.pull, tangent, moved)
    poison(field.pull)
    ours()

    x, some = torch.from_dlpack(points), slice(0, None, max(1, n * n // (8 * _CHECKED)))
    keys = x[0].double()
    parts = keys[some].split(_CHECKED // n)
    pull = torch.cat([(queries @ keys.T).softmax(1) @ keys for queries in parts])
    exact = pull - (pull * keys[some]).sum(1, keepdim=True) * keys[some]
    error = checked_error(case, torch.from_dlpack(field.pull)[0, some], pull, 1e-5)
    checked_error(f"{case}'s projection", torch.from_dlpack(tangent)[0, some], exact, 1e-3)

    peers = {"float32 SDPA": _peer(x, torch.float32)} if n <= 1 << 16 else {}
    peers |= {"float16 SDPA": _peer(x, torch.float16)} if device.is_gpu else {}
    times = race(device, {"ours": ours}, peers, rounds=3 if n <= 1 << 16 else 1)
    return [
        row(
            case + "/float16" * ("16" in name),
            *(times["ours"], name, times[name], error),
            peer_error=relative_error(peer()[0, 0, some, :d], pull),
        )
        for name, peer in peers.items()
    ]
