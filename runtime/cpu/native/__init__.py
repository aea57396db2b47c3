"""The native code that every kernel shares: scheduling, address checks, races and counts."""

from ..ir import Unit
from . import addresses, async_checker, checker, global_checker, scheduler, seats, traffic


def support_library() -> Unit:
    unit = Unit()
    for part in (scheduler, seats, addresses, checker, async_checker, global_checker, traffic):
        part.define(unit)
    return unit
