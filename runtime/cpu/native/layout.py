"""The memory that Python, the scheduler and compiled kernels share.

A worker thread owns a `Worker` and an arena of equal slots, one for each resident cluster. A kernel
without clusters has clusters of one block. A slot has this for each of its blocks:

    Block | Warp and its registers, for each warp | shared memory | local memory | shadows

Slots hold no pointers into themselves, so the arena can move when it grows.
"""

import ctypes
from ctypes import Structure, c_uint32, c_uint64, c_void_p
from enum import IntEnum, IntFlag
from typing import Any

WARP_SIZE = 32
BARRIERS = 16
MOST_CLUSTER = 16
RANK_SHIFT = 24  # An address in another block has its rank plus 1 above so many bits.
CHUNK = 16  # bytes, the least that TMA and `wgmma` move
MOST_FRAGMENTS = 64  # that the checker follows in a kernel
NOWHERE, START = 0xFFFFFFFF, 0xFFFFFFFE  # places that are no piece of a kernel
# Generic addresses of shared and local memory lie where no host address does.
SHARED_WINDOW, LOCAL_WINDOW = 1 << 62, 1 << 61
SITE_BYTES = 16  # Each global access remembers the start and length of the region it last used.
PAGE_WORDS, SHADOW_PAGES = 1024, 8192  # The checker follows 32 MiB of a launch's writable memory.
PAGE_SLOTS, RELEASING_BLOCKS = 2 * SHADOW_PAGES, 1 << 16
SECTOR_SLOTS, REUSE_CLASSES = 1 << 17, 20
# A folded array has addresses of its own, which wrap around in a small piece of host memory.
FOLDED, FOLDED_ARRAY_BITS, MOST_FOLDED, FOLD_BYTES = 1 << 60, 44, 256, 1 << 14


class Status(IntEnum):
    DONE = 0
    PAUSED = 1  # out of fuel; calling again goes on
    FAULTED = 2
    YIELDED = 3  # waiting for another block
    CROWDED = 4  # needs a larger arena to start another block
    SYNCED = 5  # All of the warp is at `bar.sync 0`, and goes on at `place[0]`.


class Fault(IntEnum):
    OUT_OF_BOUNDS = 1
    MISALIGNED = 2
    READ_ONLY = 3
    TRAP = 4
    ASSERTION = 5
    DEADLOCK = 6
    BAD_BARRIER = 7
    BAD_TARGET = 8
    RACE = 9
    UNINITIALISED = 10
    IN_FLIGHT = 11
    PARTIAL_BARRIER = 12
    SPLIT_BARRIER = 13
    BAD_PRINT = 14
    PARTIAL_WARP = 15
    BAD_TENSOR_COPY = 16
    LOAD_IN_FLIGHT = 17
    READ_IN_FLIGHT = 18
    REGISTER_IN_FLIGHT = 19
    NO_SUCH_BLOCK = 20


class Access(IntFlag):
    """What an access does. With no space named, the address is generic."""

    GLOBAL = 1
    SHARED = 2
    LOCAL = 4
    WRITE = 8
    STRONG = 16  # atomic or volatile: two of these do not race
    ASYNC = 32
    UPDATE = 64  # reads before it writes
    UNCOUNTED = 128
    UNCHECKED = 256  # for races in global memory
    TMA = 512
    WGMMA = 1024
    CLUSTER = 2048  # Its address may be in another block's shared memory.


class Queue(IntEnum):
    """Of the groups that a warp commits, and later waits for."""

    WGMMA = 0
    TMA = 1


class Barrier(IntFlag):
    WAITS = 1  # all but `bar.arrive`
    ALIGNED = 2


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, type_) for type_, names in groups for name in names.split()]


def padded(size: int, alignment: int = 64) -> int:
    return -(-size // alignment) * alignment


class Region(Structure):
    _fields_ = _fields((c_uint64, "start length writable"))


class TensorMap(Structure):
    """Its axes start with the fastest. `size` is an element's, and the last three are im2col's."""

    _fields_ = _fields(
        (c_uint64, "pointer"),
        (c_uint64 * 4, "strides"),
        (c_uint32, "size box_rows rounds group"),
        (c_uint32 * 5, "shape"),
        (c_uint32 * 3, "firsts counts steps"),
    )


class Launch(Structure):
    """Written by Python before a launch. Only `next_block` changes during one."""

    _fields_ = _fields(
        (c_void_p, "code parameters data thread_ids print"),
        # The launch's own regions are searched first, then every array on the device.
        (c_void_p, "regions all_regions"),
        (c_void_p, "page_table shadow_pages released"),  # for checking
        (c_void_p, "traffic passes sectors folds outcomes"),  # for counting
        (c_uint64, "region_count all_region_count blocks"),
        (c_uint64, "warp_bytes shared_at local_at shadow_at chunks_at block_bytes slot_bytes"),
        (c_uint32 * 3, "nctaid ntid cluster_nctaid nclusterid"),
        (c_uint32, "cluster_nctarank"),
        (c_uint32, "threads warps sites checking races_only counting batch"),
        (c_uint32, "shared_bytes dynamic_shared_bytes shared_grain local_bytes local_stride"),
        (ctypes.c_char * 64, "own_cache_line"),
        (c_uint64, "next_block"),
    )


class Worker(Structure):
    _fields_ = _fields(
        (c_void_p, "launch arena site_cache"),
        (c_uint64, "fuel clock claimed claimed_end fault_address"),
        (c_uint32, "started capacity resident cursor idle_turns"),
        (c_uint32, "fault fault_line fault_thread fault_access fault_size"),
        (c_uint32, "other_line other_thread other_block other_wrote"),
        (c_uint32, "time pages"),  # the checker's
        (c_uint32 * 3, "fault_block"),
        (ctypes.c_char * 64, "own_cache_line"),
    )


class SeatState(IntEnum):
    FREE = 0
    OFFERED = 1
    WORKING = 2


class Seat(Structure):
    """Where a thread of the pool waits for a launch."""

    _fields_ = _fields(
        (c_void_p, "worker"), (c_uint32, "state"), (ctypes.c_char * 116, "own_cache_line")
    )


class Block(Structure):
    _fields_ = _fields(
        (c_uint32 * 3, "ctaid cluster_ctaid clusterid"),
        # The first block has the rank that runs next, and a clock for each parity of the barrier.
        (c_uint32, "cluster_ctarank next_rank"),
        (c_uint32 * (2 * WARP_SIZE), "cluster_clocks"),
        (c_uint32, "live_warps cursor progressed yielded is_new"),
        (c_uint32 * BARRIERS, "arrived expected voted_true voters barrier_place"),
        # The checker's vector clocks, with an entry for each warp.
        # `acquired` is when a warp, or one that it has seen, last read a flag in global memory.
        (c_uint32, "number acquired"),
        (c_uint32 * BARRIERS, "barrier_acquired"),
        (c_uint32 * WARP_SIZE, "published"),
        (c_uint32 * (BARRIERS * WARP_SIZE), "barrier_clocks"),
    )


class Warp(Structure):
    """A lane that is alive and not running is in one of the five masks after `alive`."""

    _fields_ = _fields(
        (c_uint64 * WARP_SIZE, "deposit exchange"),
        (c_uint32 * WARP_SIZE, "members place cluster_arrivals"),
        (c_uint32, "index alive ready released yielded at_barrier at_sync"),
        (c_uint32, "mask next_place spins wait_line from_exchange counted"),
        (c_uint32, "barrier barrier_threads barrier_flags barrier_votes voted_true voters"),
        # The checker's: what this warp has seen of each warp, and each lane of each other lane.
        # A clock has the warp's `entry`, which counts through its cluster, and wraps around.
        (c_uint32, "acquired entry"),
        (c_uint32 * WARP_SIZE, "seen fenced committed"),
        (c_uint32 * (WARP_SIZE * WARP_SIZE), "lane_seen"),
        # Groups committed to each queue, and how many of `wgmma`'s must end to free each fragment.
        (c_uint32 * len(Queue), "groups"),
        (c_uint32 * MOST_FRAGMENTS, "fragments"),
        (c_uint32, "finished_groups loading_phase"),
    )


class Shadow(Structure):
    """The checker's memory of one shared word or byte. Each access is a packed stamp."""

    _fields_ = _fields((c_uint64, "write"), (c_uint64 * 3, "reads"))


class ChunkShadow(Structure):
    """What is in flight in a chunk: each warp's read, or when it ended, and a load's phase."""

    _fields_ = _fields((c_uint32 * WARP_SIZE, "readers"), (c_uint32, "phase line"))


class WordShadow(Structure):
    """Its memory of a global word. An origin is a block's number, and a bit for each byte."""

    _fields_ = _fields((c_uint64 * 4, "stamps"), (c_uint32 * 4, "origins"))


class Traffic(Structure):
    """A launch's accesses.

    `reuses` counts loaded sectors by log2 of the distance to their last use, and its last class is
    for first uses. `requests` counts a warp's loads by the class of their furthest sector.
    """

    _fields_ = _fields(
        (c_uint64, "loaded_bytes stored_bytes lines stored_sectors atomics"),
        (c_uint64, "wavefronts shared_repeats"),  # Repeats are lanes' atomics on one shared word.
        (c_uint64 * REUSE_CLASSES, "reuses requests"),
        (c_uint64 * WARP_SIZE, "warp_steps"),
        (c_uint32 * WARP_SIZE, "clocks"),
    )


BLOCK_HEADER = padded(ctypes.sizeof(Block))
WARP_HEADER = padded(ctypes.sizeof(Warp))
