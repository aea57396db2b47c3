"""The menus of the kernels that no cost model has features for. Their plain estimates rank them."""

from typing import NamedTuple

import numpy as np

from ...fusion.work import Work
from ...target import Target
from ..bands import band_schedules
from ..tma_sweeps import TmaOptions, TmaSweep
from .matmuls import AttentionFacts
from .menus import ACTIONS, REVISION, Menu, menu_of


class Estimates(NamedTuple):
    """Each option has a schedule's numbers, then its seconds, its later seconds and its branch."""

    kind: str
    context: tuple[float, ...]
    options: tuple[tuple[float, ...], ...]


def estimates_menu(facts: Estimates) -> Menu:
    *choices, seconds, later, branches = np.array(facts.options, float).T
    ranks = np.array([np.unique(field, return_inverse=True)[1] for field in choices])
    columns = {"choices": np.array(choices, int), "codes": np.minimum(ranks, ACTIONS - 1)}
    columns |= {"figures": np.array([*choices, seconds * 1e6, later * 1e6], np.float32)}
    columns |= {"seconds": seconds, "later_seconds": later, "branches": branches.astype(int)}
    columns |= {"revisions": np.array([REVISION + 1])}
    order = np.argsort(seconds + later, kind="stable")
    return menu_of(facts.kind, facts, columns, order[0], order)


def about_tma_sweeps(given: TmaOptions) -> Estimates:
    """The staged loop has zeros for its numbers, and leaves all its time to a later choice."""
    options = []
    for sweep, total in given.seconds.items():
        if sweep is None:
            options.append((*[0] * len(TmaSweep._fields), 0, total, 0))
        else:
            later = 0 if sweep.takes_twin else given.twin_seconds
            options.append((*sweep, total - later, later, 1 + sweep.takes_twin))
    return Estimates("attention", AttentionFacts.of(given.problem).context, tuple(options))


def tma_sweep_of(numbers: tuple[int, ...]) -> TmaSweep | None:
    *sizes, takes_twin, lags = numbers
    return TmaSweep(*sizes, takes_twin=bool(takes_twin), lags=bool(lags)) if sizes[0] else None


def about_band_schedules(work: Work, target: Target) -> Estimates:
    """The best is taken to run at the memory's speed."""
    costs = band_schedules(work)
    unit = work.bytes_moved / target.bytes_a_second / min(costs.values())
    options = ((*each, cost * unit + target.launch_seconds, 0, 0) for each, cost in costs.items())
    context = work.row.size, work.column.size, work.band, work.bytes_moved
    return Estimates("reduce", context, tuple(options))
