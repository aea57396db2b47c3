"""The special registers, such as `%tid.x`."""

from ..ir import I32, I64, Value
from ..native.context import Context
from ..native.layout import WARP_SIZE

_AXES = {"x": 0, "y": 1, "z": 2}
_OF_BLOCK = {"%ctaid", "%clusterid", "%cluster_ctaid", "%cluster_ctarank"}
_OF_LAUNCH = {"%ntid", "%nctaid", "%nclusterid", "%cluster_nctaid", "%cluster_nctarank"}
_CONSTANTS = {"%nwarpid": 64, "%smid": 0, "%nsmid": 1}
_CLOCKS = {"%clock", "%clock64", "%clock_hi", "%globaltimer", "%globaltimer_lo", "%globaltimer_hi"}
_TICK = 1000  # A clock moves on by this much each time that it is read.
_LANE_MASKS = {
    "%lanemask_eq": lambda lane: 1 << lane,
    "%lanemask_lt": lambda lane: (1 << lane) - 1,
    "%lanemask_le": lambda lane: (2 << lane) - 1,
    "%lanemask_gt": lambda lane: -2 << lane,
    "%lanemask_ge": lambda lane: -1 << lane,
}


def special_register(c: Context, name: str) -> Value | None:
    stem, _, component = name.partition(".")
    axis = _AXES.get(component)
    if stem == "%tid" and axis is not None:
        row = c.launch["thread_ids"].at((c.warp["index"] * 3 + axis) * (4 * WARP_SIZE))
        return row.load(I32.times(WARP_SIZE))
    if stem in _OF_BLOCK | _OF_LAUNCH and (axis is None) == stem.endswith("rank"):
        record = c.block if stem in _OF_BLOCK else c.launch
        return record[stem[1:] if axis is None else (stem[1:], axis)]
    if name in _LANE_MASKS:
        return c.b.vector(I32, map(_LANE_MASKS[name], range(WARP_SIZE)))
    if name in _CONSTANTS:
        return c.b.constant(I32, _CONSTANTS[name])
    if name in _CLOCKS:
        c.worker["clock"] += _TICK
        return c.worker["clock"] >> (32 if name.endswith("_hi") else 0)
    match name:
        case "%laneid":
            return c.lane_ids
        case "%warpid":
            return c.warp["index"]
        case "%gridid":
            return c.b.constant(I64, 1)
        case "%dynamic_smem_size":
            return c.launch["dynamic_shared_bytes"]
        case "%total_smem_size":
            return c.launch["shared_bytes"]
        case _:
            return None
