"""Regions with their schedules, and what makes those valid."""

from typing import NamedTuple

from ..fusion.regions import Region
from ..graph.buffers import Buffer
from ..graph.graph import Stage, require
from ..graph.nodes import Node
from ..target import Target, Targets
from .loops import MOST_THREADS, Schedule
from .sweeps import Sweep
from .tiling.tilings import Tiling
from .tma_sweeps import TmaSweep

_MOST_REGISTERS = 255  # of a thread
_SHORT_BYTES, _SHORT_MULTIPLICATIONS = 48e6, 4e9  # about ten times a launch's gap on an H100


class Footprint(NamedTuple):
    """What one block needs."""

    threads: int
    registers: int  # for each thread. It is an estimate, since the assembler allots them.
    shared_bytes: int  # at most
    cluster: int = 1


class ScheduledRegion(Node):
    region: Region
    schedule: Schedule | Tiling | Sweep | TmaSweep
    description: str
    footprint: Footprint
    subject: object  # what the agent was shown when it made the choice that led to this kernel
    bytes_moved: int
    multiplications: int = 0  # on the tensor cores
    precision: str = ""

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.region.outputs

    @property
    def stored_inputs(self) -> tuple[Buffer, ...]:
        return self.region.inputs

    @property
    def is_short(self) -> bool:
        """Whether the gap before its launch counts beside its own time."""
        return self.bytes_moved < _SHORT_BYTES and self.multiplications < _SHORT_MULTIPLICATIONS

    def describe(self) -> str:
        return self.description

    def __str__(self) -> str:
        return f"{self!r}\n    {self.schedule}\n    {self.footprint}"


class Schedules(Stage[Node]):
    """Its steps are scheduled regions and calls."""


def _validate(step: ScheduledRegion, target: Target) -> None:
    threads, registers, shared_bytes, cluster = step.footprint
    limits = {
        "threads": (threads, MOST_THREADS),
        "registers in a thread": (registers, _MOST_REGISTERS),
        "registers": (threads * registers, target.registers),
        "bytes of shared memory": (shared_bytes, target.shared_bytes),
        "blocks in a cluster": (cluster, target.largest_cluster if target.has_clusters else 1),
    }
    for what, (needed, limit) in limits.items():
        require(needed <= limit, step.schedule, f"needs {needed} {what}, and the card has {limit}")


def validate(schedules: Schedules, targets: Targets) -> None:
    for step in schedules.steps:
        if isinstance(step, ScheduledRegion):
            _validate(step, targets[step.device])
