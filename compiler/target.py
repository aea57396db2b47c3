"""What the compiler knows of a card."""

from typing import NamedTuple


class Target(NamedTuple):
    """What a schedule depends on of a device."""

    arch: int = 90
    multiprocessors: int = 132
    has_clusters: bool = False
    shared_bytes: int = 227 << 10  # that a block can have
    is_gpu: bool = True
    largest_cluster: int = 8  # if it has any. A MIG slice allows fewer blocks.

    # Every card is given an H100's figures. Only the order of the estimates depends on its rates.
    registers = 1 << 16  # of a multiprocessor
    l2_bytes = 48 << 20
    hertz = 1.7e9
    bytes_a_second = 2.8e12
    launch_seconds = 2e-6


Targets = dict[str, Target]  # by device
