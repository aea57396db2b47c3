"""Kernels that the agent writes and tunes, against plain CUDA under nvcc."""

import dataclasses
import time
from contextlib import closing
from typing import Any

import numpy as np
import torch

from ...agents.kernels.tuners import TUNERS, Schedule
from ...agents.kernels.writers import write_with_ppo
from ...envs import KERNELS, KernelVerifier, ScheduleEnv
from ...envs.kernels.drafts import Rules
from ...envs.kernels.scoring import Screen
from ...envs.kernels.writing import MAX_INSTRUCTIONS
from ...grammar.kernels import Kernel, Lowered, lower_kernel
from ...grammar.kernels.lowering import ENTRY
from ...ptx_kernels import Matmul
from ...ptx_kernels.gemm.pack import packed
from ...ptx_kernels.launching import Launches, shared_device
from ...runtime import Device, LaunchError
from ...runtime.toolchain import compile_cuda
from ..harness.racing import checked_error, open_beside_torch, race, torch_at_its_best
from ..harness.results import row

# The side, the seconds of tuning, and the plain kernel's work for out[i][j].
_CASES = {
    "matmul": (2048, 60, "float s = 0; for (int k = 0; k < N; k++) s += a[i*N + k] * b[k*N + j];"),
    "transpose": (8192, 10, "float s = a[j*N + i];"),
}
_PLAIN = """extern "C" __global__ void plain(
    const float* __restrict__ a, {second} float* __restrict__ out) {{
    const int N = {side}, W = {width}, H = 256 / W;
    int i = blockIdx.x / (N / W) * H + threadIdx.x / W;
    int j = blockIdx.x % (N / W) * W + threadIdx.x % W;
    {work}
    out[i*N + j] = s;
}}"""


def run(device_name: str | None) -> tuple[str, list[dict[str, Any]]]:
    device = open_beside_torch(device_name)
    with torch_at_its_best():
        return device.name, [x for name in _CASES for x in _case(device, name)]


def _written(name: str, verifier: KernelVerifier) -> Kernel:
    rng = np.random.default_rng(0)
    screen = Screen(Rules(KERNELS[name], MAX_INSTRUCTIONS), shared_device("cpu"), rng)
    with torch.enable_grad():
        kernels = (kernel for scores in write_with_ppo(screen, rng) for _, kernel in scores)
        return next(kernel for kernel in kernels if kernel and verifier.check(kernel).right)


def _tuned(env: ScheduleEnv, agent: str, seconds: float) -> tuple[Schedule, int]:
    env.times.clear()
    end, best = time.monotonic() + seconds, Schedule(env.first_seconds, (), env.start)
    for found in TUNERS[agent](env, np.random.default_rng(0)):
        if time.monotonic() > end:
            break
        best = min(best, found, key=lambda schedule: schedule.seconds)
    return best, len(env.times)


def _case(device: Device, name: str) -> list[dict[str, Any]]:
    side, seconds, work = _CASES[name] if device.is_gpu else (128, 5, "")
    task = dataclasses.replace(KERNELS[name], sizes=dict.fromkeys(KERNELS[name].sizes, side))
    with closing(KernelVerifier(KERNELS[name], device)) as verifier:
        env = ScheduleEnv(task, _written(name, verifier), device=device)
        (ours, count), (chance, _) = (_tuned(env, agent, seconds) for agent in ("evolve", "random"))
        if not (verdict := verifier.check(ours.kernel)).right:
            raise LaunchError(f"the tuned {name} is {verdict}")
    inputs, (out,), case = env.stopwatch.inputs, env.stopwatch.outputs, f"{name}-{side}"

    def launcher(lowered: Lowered, entry: str = ENTRY) -> Launches:
        launches, kernel = Launches(), device.load(lowered.ptx).kernel(entry)
        launches.add(kernel, *inputs, out, grid=lowered.grid, block=lowered.block)
        return launches

    kernels = {"ours": ours.kernel, "random search": chance.kernel, "untuned": env.start}
    sides = {x: launcher(lower_kernel(y, task.shapes, task.sizes)) for x, y in kernels.items()}
    for label, width in (("nvcc -O3", 32), ("nvcc, 16 x 16 threads", 16)) * device.is_gpu:
        source = _PLAIN.format(
            second="const float* __restrict__ b," * len(inputs[1:]),
            side=side,
            width=width,
            work=work,
        )
        sides[label] = launcher(
            Lowered(compile_cuda(source, device.arch), side * side // 256, 256), "plain"
        )
    a, b, result = (torch.from_dlpack(x) for x in (inputs[0], inputs[-1], out.reshape(side, side)))
    if name == "matmul":
        sides["hand-written PTX"] = Matmul(inputs[0], inputs[1], out=out.reshape(side, side))
        peers = {"PyTorch": lambda: torch.matmul(a, b, out=result)}
    else:
        sides["hand-written PTX"] = by_hand = Launches()
        packed(by_hand, inputs[0].reshape(1, side, side), "f32", transpose=True, out=out)
        peers = {"PyTorch": lambda: result.copy_(a.T)}
    exact, errors = torch.tensor(env.stopwatch.expected[0], device=device.location), {}
    for label, launches in sides.items():
        result.fill_(np.nan)
        launches()
        errors[label] = checked_error(f"{case}, {label},", result, exact, task.rtol)
    times = race(device, sides, peers)
    more = {"rewrites": list(map(str, ours.actions)), "kernels": count, "tuning_seconds": seconds}
    others = sorted((x for x in times if x != "ours"), key=lambda x: "nvcc" not in x)
    cases = {peer: case if peer == "nvcc -O3" else f"{case}/{peer}" for peer in others}
    return [row(cases[x], times["ours"], x, times[x], errors["ours"], **more) for x in others]
