"""The native code that every kernel shares: scheduling, address checks and the race checker."""

from ..ir import Unit
from . import addresses, checker, scheduler, seats


def support_library() -> Unit:
    unit = Unit()
    for part in (scheduler, seats, addresses, checker):
        part.define(unit)
    return unit
