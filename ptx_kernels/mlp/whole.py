"""Plans and launches the kernel that runs a whole network at once."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...runtime import Device, DeviceArray
from ..launching import Launches, ceil_div, has_mma, is_hopper, load_builtin
from .shape import Shape

_MAX_PRODUCTS = 400  # of 16 x 16 weights by 8 samples, in a warp: the code is unrolled
_MAX_CLASSES = 256


class Layer(NamedTuple):
    number: int
    inputs: int
    outputs: int
    offset: int  # of its weights among the parameters
    aligned: bool  # whether its rows can be read 16 bytes at a time
    tiles: int  # of 16 units, in a block
    share: int  # the units from one block's first to the next one's
    steps: int  # a warp's chunks of 16 inputs
    busy_warps: int
    readers: int  # the blocks that its activations are sent to; 0 if they stay where they are
    start: int  # of its activations, in shared memory
    pitch: int  # floats from one sample's activations to the next one's
    barrier: int
    is_last: bool


class Part(NamedTuple):
    """As many of a block's tiles as a warp can hold the sums of."""

    name: str
    layer: Layer
    first: int  # unit
    tiles: int
    rounds: int  # in which the block's threads add up four sums each
    is_last: bool


class Step(NamedTuple):
    name: str
    layer: Layer
    part: Part
    number: int


@dataclass(frozen=True)
class Plan:
    shape: Shape
    cluster: int
    rows: int  # samples for a cluster, a multiple of 8
    warps: int = 8
    aligned: bool = True  # whether the samples start at a multiple of 16 bytes

    @property
    def tiles(self) -> int:
        return 4 if self.rows <= 32 else 2

    @cached_property
    def layers(self) -> list[Layer]:
        layers, offset, count = [], 0, len(self.shape.layers)
        start = 4 * self.warps * self.rows * (16 * self.tiles + 4)
        for number, (inputs, outputs) in enumerate(self.shape.layers):
            is_last, chunks = number == count - 1, ceil_div(inputs, 16)
            writers = 1 if is_last else self.cluster
            tiles = ceil_div(outputs, 16 * writers)
            pitch = (tiles * writers | 1) * 16  # so that two rows of a load meet no bank twice
            readers = 0 if writers == 1 else 1 if number == count - 2 else self.cluster
            layer = Layer(
                *(number, inputs, outputs, offset),
                aligned=not (inputs | offset) % 4 and (self.aligned or number > 0),
                tiles=tiles,
                share=0 if is_last else 16 * tiles,
                steps=ceil_div(chunks, self.warps),
                busy_warps=min(chunks, self.warps),
                readers=readers,
                start=start,
                pitch=pitch,
                barrier=start + 4 * self.rows * pitch,
                is_last=is_last,
            )
            layers.append(layer)
            offset, start = offset + (inputs + 1) * outputs, layer.barrier + 16
        return layers

    @property
    def shared(self) -> int:
        return self.layers[-1].barrier + 16

    def fits(self, device: Device) -> bool:
        products = sum(layer.tiles * layer.steps for layer in self.layers) * self.rows // 8
        small = products <= _MAX_PRODUCTS and self.shape.widths[-1] <= _MAX_CLASSES
        return small and self.shared <= device.max_shared

    def _steps(self) -> list[Step]:
        steps = []
        for layer in self.layers:
            for first in range(0, layer.tiles, self.tiles):
                tiles, name = min(self.tiles, layer.tiles - first), f"{layer.number}_{first}"
                rounds = ceil_div(4 * tiles * self.rows, 32 * self.warps)
                part = Part(name, layer, 16 * first, tiles, rounds, first + tiles == layer.tiles)
                steps += [Step(f"{name}_{x}", layer, part, x) for x in range(layer.steps)]
        return steps

    @property
    def schedule(self) -> list[tuple[str, Step | Part]]:
        """The kernel's actions, with each load as early as there are registers to hold it."""
        steps, actions, loaded = self._steps(), [], 0
        held = [8 * x.part.tiles + (0 if x.layer.number else self.rows // 2) for x in steps]
        spare = min(2048 // self.warps, 256) - self.rows * (self.tiles + 2) // 2 - 72
        for index, step in enumerate(steps):
            while loaded <= index or (
                loaded < len(steps) and sum(held[index : loaded + 1]) <= spare
            ):
                actions.append(("load", steps[loaded]))
                loaded += 1
            actions.append(("multiply", step))
            if step.number == step.layer.steps - 1:
                actions.append(("finish", step.part))
        return actions


def choose_plan(device: Device, shape: Shape, samples: DeviceArray) -> Plan | None:
    """The plan that spreads the weights widest while all its blocks run at once, if any does."""
    if not has_mma(device):
        return None
    clustered = is_hopper(device) and len(shape.layers) > 1
    for cluster, rows in [(8, 8), (8, 16), (4, 16), (4, 24), (2, 16), (2, 32)] * clustered + [
        (1, 8)
    ]:
        plan = Plan(shape, cluster, rows, aligned=not samples.pointer % 16)
        # A cluster needs neighbouring multiprocessors, so large ones leave some unused.
        room = device.multiprocessors * (3 if cluster > 2 else 4) // 4
        if cluster * ceil_div(len(samples), rows) <= room and plan.fits(device):
            return plan
    return None


def add_whole(
    launches: Launches, plan: Plan, parameters: DeviceArray, x: DeviceArray, out: DeviceArray
) -> None:
    launches.add(
        load_builtin(x.device, "mlp/whole", plan=plan),
        *(parameters, x, out, len(x)),
        grid=plan.cluster * ceil_div(len(x), plan.rows),
        block=32 * plan.warps,
        shared=plan.shared,
    )
