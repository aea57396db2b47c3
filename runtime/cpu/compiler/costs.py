"""What one pass of a warp through a piece of a kernel asks of a GPU's units."""

import collections
import math
import re
from typing import NamedTuple

from .pieces import Piece
from .steps import Register, Step

_FREE = {"mov", "cvta", "exit", "warp.meet", "warp.synced"}  # ptxas makes no instruction of most
_APPROXIMATED = {"ex2", "lg2", "sin", "cos", "tanh", "rsqrt", "rcp", "sqrt", "div"}
_EXCHANGES = {"shfl", "redux", "match"}
_FLOATS = {"f16": 1, "bf16": 1, "f32": 1, "f64": 1, "f16x2": 2, "bf16x2": 2}  # in a register
_NEAR_SPACES = {"param", "const", "shared", "shared::cta", "local"}
_ALU_CYCLES, _SLOW_CYCLES = 4, 24  # until a result is ready


class Costs(NamedTuple):
    steps: float = 0  # of PTX
    issued: float = 0  # machine instructions
    special: float = 0  # for the special-function unit
    doubles: float = 0
    exchanges: float = 0  # shuffles, which share the path of shared memory
    local: float = 0  # words of local memory
    barriers: float = 0
    tensor_products: float = 0  # multiply-adds, of 16 bits
    chain: float = 0  # cycles along the longest dependence, without global memory's
    round_trips: float = 0  # to global memory, one after another
    late_trips: float = 0  # whose results only a later piece needs
    products: float = 0  # multiply-adds of one lane


def _issued(step: Step, words: set[str]) -> float:
    is_float, is_wide = bool(words & _FLOATS.keys()), bool(words & {"s64", "u64", "b64", "f64"})
    if step.opcode in _FREE or "param" in words or step.opcode == "cvt" and not is_float:
        return 0
    if step.opcode in ("div", "rem") and not is_float:
        return 40 if is_wide else 20
    if step.opcode in _APPROXIMATED and "rn" in words:
        return 9  # an approximation, and its correction
    return 2 if is_wide and not is_float and step.opcode not in ("ld", "st") else 1


def _tile_products(step: Step) -> int:
    shapes = (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", word) for word in step.modifiers)
    if step.opcode in ("mma", "wgmma") or step.opcode == "wmma" and "mma" in step.modifiers:
        warps = 4 if step.opcode == "wgmma" else 1
        return sum(math.prod(map(int, x.groups())) for x in shapes if x) // warps
    return 0


def costs_of(piece: Piece) -> Costs:
    total = collections.defaultdict[str, float](float)
    cycles, trips = collections.defaultdict[Register, float](float), collections.Counter[Register]()
    needed = stored = 0  # the round trips that something here waits for, and that a store did
    for step in piece.all_steps:
        words, opcode, tile = set(step.modifiers), step.opcode, _tile_products(step)
        issued = _issued(step, words)
        is_load = opcode in ("ld", "ldu", "atom") or opcode == "wmma" and "load" in words
        is_far = not words & _NEAR_SPACES
        total["steps"] += 1
        total["issued"] += issued
        total["special"] += opcode in _APPROXIMATED or opcode == "rem"
        total["doubles"] += issued * ("f64" in words and opcode not in ("ld", "st"))
        total["exchanges"] += opcode in _EXCHANGES
        total["local"] += ("local" in words and opcode != "cvta") * (4 if "v4" in words else 1)
        total["barriers"] += opcode == "bar"
        total["tensor_products"] += tile * (2 if "tf32" in words else 1)
        total["products"] += tile / 32
        if opcode in ("fma", "mad", "mul"):
            total["products"] += max((_FLOATS.get(word, 0) for word in words), default=0)
        waited = max((trips[x] for x in step.reads), default=0)
        needed = max(needed, waited * bool(issued))
        if opcode == "cp" and words & {"wait_group", "wait_all"}:
            total["late_trips"] += 1
        if opcode == "st" and is_far:
            stored = max(stored, waited)
        if is_load and is_far:  # Only a read-only load can move ahead of a store.
            waited = 1 + (waited if "nc" in words else max(waited, stored))
        is_slow = is_load or tile or opcode in _EXCHANGES or opcode in _APPROXIMATED
        delay = _ALU_CYCLES * issued + _SLOW_CYCLES * bool(is_slow and issued)
        ready = delay + max((cycles[x] for x in step.reads), default=0)
        for register in step.writes:
            cycles[register], trips[register] = ready, waited
    total["chain"], total["round_trips"] = max(cycles.values(), default=0), needed
    total["late_trips"] += max(trips.values(), default=0) > needed
    return Costs(**total)
