"""Estimates how long a launch takes on an H100, from its counts and its occupancy."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.isolated import Counts

NAME = "an H100"
_SMS, _HERTZ, _SECTOR = 132, 1.755e9, 32
_SM_WARPS, _SM_BLOCKS, _SM_REGISTERS, _SM_BYTES, _L2_BYTES = 64, 32, 65536, 256 << 10, 50e6
_PEAK_BYTES, _PEAK_PRODUCTS = 3.35e12, 33.5e12  # a second, in memory and in float32
_TENSOR_PRODUCTS = 2500  # of an SM in a cycle, by `mma`. It is from the data sheet, and not fitted.
_SPARE_REGISTERS = 14  # for the values within a piece


class Load(NamedTuple):
    """A launch at the problem's own sizes."""

    counts: Counts  # over the whole grid
    blocks: int
    busy_blocks: float  # the grid's work, over that of its busiest block
    threads: int  # of a block
    footprint: int  # the bytes of its arrays
    written: int  # the bytes of those that it can write


class Weights(NamedTuple):
    """Cycles of an SM, unless they say otherwise. `benchmarks.suites.reward.fitted` finds them."""

    launch: float = 5960
    block: float = 136  # to start one
    issue: float = 0.742  # of one of four schedulers, for each instruction
    special: float = 3.84
    double: float = 0.302
    line: float = 1.05  # of L1, for each cache line of an access
    wavefront: float = 0.283
    shared_atomic: float = 4
    l1_miss: float = 0.468  # for each sector that an SM loads or stores through L2
    l2_load: float = 0.00299  # cycles of the whole card, for each sector
    l2_store: float = 0.0201
    dram: float = 0.0214
    spilled: float = 0.275  # the share of repeated sectors that L2 misses, if the arrays exceed it
    atomic: float = 1.51  # for each one that waits for the same sector
    chain: float = 2.04  # The rest are a warp's waits.
    hit: float = 80.4
    miss: float = 273
    late: float = 0.471  # the share of a round trip that is not hidden when its use comes later
    barrier: float = 62.6
    start: float = 236
    l1_share: float = 0.963  # of the cache, that holds what is read again
    l2_share: float = 1.07
    sharpness: float = 2.39  # Units that are nearly as busy as the busiest slow it down too.


def floor_seconds(nbytes: int, products: int) -> float:
    """The roofline: one launch that moves each byte once, or does each product in float32."""
    return Weights().launch / _HERTZ + max(nbytes / _PEAK_BYTES, products / _PEAK_PRODUCTS)


def _resident_blocks(load: Load) -> int:
    warps = -(-load.threads // 32)
    registers = min(load.counts["registers"] + _SPARE_REGISTERS, 255)
    by_memory = (_SM_BYTES - (28 << 10)) // (load.counts["shared_bytes"] + 1024)
    by_registers = _SM_REGISTERS // (32 * warps * registers)
    most = min(_SM_BLOCKS, _SM_WARPS // warps, by_registers, by_memory)
    return max(1, min(most, math.ceil(load.busy_blocks / _SMS)))


def _missed(classes: list[float], sectors_a_warp: float) -> float:
    """Of the reuses in each class of distance, those that a cache of this size has lost."""
    distances = 2.0 ** (np.arange(len(classes) - 1) - 0.5)
    return float(np.dot(classes[:-1], 1 / (1 + (sectors_a_warp / distances) ** 2)))


def seconds(load: Load, weights: Weights = Weights()) -> float:  # noqa: B008
    counts, w, resident = load.counts, weights, _resident_blocks(load)
    busy_warps = sum(counts["warp_steps"]) / max(*counts["warp_steps"], 1) or 1
    warps, sms = resident * busy_warps, min(_SMS, load.busy_blocks)
    sm_share = math.ceil(load.busy_blocks / _SMS) / load.busy_blocks  # of the busiest SM

    l1 = w.l1_share * max(_SM_BYTES - resident * counts["shared_bytes"], 1 << 14) / _SECTOR / warps
    l2 = w.l2_share * _L2_BYTES / _SECTOR / (warps * sms)
    first_uses, stored = counts["reuses"][-1], counts["stored_sectors"]
    from_l2 = first_uses + _missed(counts["reuses"], l1)
    # Blocks that run at the same time share sectors through L2, which a block alone cannot show.
    from_dram = min(first_uses + stored, load.footprint / _SECTOR)
    if load.footprint > _L2_BYTES:
        from_dram += w.spilled * (first_uses + stored - from_dram) + _missed(counts["reuses"], l2)

    trips = counts["round_trips"] + w.late * counts["late_trips"]
    slow_trips = min(trips, counts["requests"][-1] + _missed(counts["requests"], l1))
    waits = w.chain * counts["chain"] + w.hit * trips + w.miss * slow_trips
    waits += w.barrier * counts["barriers"] + counts["issued"]
    waves = max(1, load.busy_blocks / (_SMS * resident))
    in_l1 = (
        w.line * (counts["lines"] + counts["local"]) + w.shared_atomic * counts["shared_repeats"]
    )
    in_l1 += w.wavefront * (counts["wavefronts"] + counts["exchanges"])
    units = [
        waves * (w.start + waits / (load.busy_blocks * busy_warps)),
        w.block * load.blocks / _SMS,
        sm_share * w.issue * counts["issued"] / min(4, warps),
        sm_share * w.special * counts["special"],
        sm_share * w.double * counts["doubles"],
        sm_share * counts["tensor_products"] / _TENSOR_PRODUCTS,
        sm_share * in_l1,
        sm_share * w.l1_miss * (from_l2 + stored),
        w.l2_load * from_l2 + w.l2_store * stored,
        w.dram * from_dram,
        w.atomic * counts["atomics"] / min(max(load.written / _SECTOR, 1), _SMS),
    ]
    busiest = max(units)
    overlap = sum((x / busiest) ** w.sharpness for x in units) ** (1 / w.sharpness)
    return (w.launch + busiest * overlap) / _HERTZ
