"""Has an agent schedule each region of loops. The others have been tiled already."""

import dataclasses

from ..fusion.groups import writing_order
from ..fusion.regions import LoopRegion, Regions
from ..graph.nodes import Empty, Node
from ..target import Target, Targets
from .attention_blocks import TiledAttention
from .bands import private_bytes, with_private_copies
from .matmuls.regions import TiledMatmul
from .rule import Rule
from .schedules import Footprint, ScheduledRegion, Schedules
from .vectors import by_rows
from .windows import windows_of


def agent_for(node: Node, agent: Rule) -> Rule:
    """What exists only because of a tiling counts as a part of that choice."""
    return Rule() if node.serves else agent


def _scheduled_loops(region: LoopRegion, agent: Rule, target: Target) -> ScheduledRegion:
    work, note = region.work, ""
    order = writing_order(region.anchor)
    if windows := windows_of(region.anchor.space, region.unplaced, order):
        block = agent.block(windows, target) if windows.blocks[1:] else windows.blocks[0]
        if sizes := [str(size) for size in (windows.phases, *block) if size > 1]:
            work = windows.in_blocks(block, order)
            note = f", in blocks of {' x '.join(sizes)}"
    elif region.unplaced:
        work = by_rows(region.anchor.space, region.unplaced, order) or work
    work = with_private_copies(work, target)
    schedule = (agent.band_schedule if work.band else agent.schedule)(work, target)
    shared = int(schedule.exchanged_bytes) if work.collectives else private_bytes(work)
    registers = schedule.width * schedule.unroll
    return ScheduledRegion(
        origins=region.origins,
        region=dataclasses.replace(region, work=work),
        schedule=schedule,
        description=schedule.describe(work) + note,
        footprint=Footprint(schedule.threads, registers, shared, schedule.cluster),
        subject=region.serves or work,
        bytes_moved=region.work.bytes_moved,
    )


def scheduled(regions: Regions, agent: Rule, targets: Targets) -> Schedules:
    steps: list[Node] = []
    for step in regions.steps:
        if isinstance(step, LoopRegion):
            steps.append(_scheduled_loops(step, agent_for(step, agent), targets[step.device]))
        elif isinstance(step, TiledMatmul | TiledAttention):
            steps.append(step.scheduled())
        elif not isinstance(step, Empty):
            steps.append(step)
    return Schedules(tuple(steps), regions.outputs, regions.num_inputs)
