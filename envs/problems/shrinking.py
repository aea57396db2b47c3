"""Scales a problem's sizes down to what the CPU device can check in a moment."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..tasks.kernel_task import Sizes


class Work(NamedTuple):
    elements: int
    products: int  # multiply-adds

    def fits(self, budget: "Work") -> bool:
        return self.elements <= budget.elements and self.products <= budget.products

    def times(self, factor: float) -> "Work":
        return Work(int(self.elements * factor), int(self.products * factor))


LARGE, SMALL = Work(1 << 17, 1 << 21), Work(1 << 12, 1 << 16)
_LONG = 4099  # A block of 1,024 threads then enters a loop that is unrolled four times.
Measure = Callable[[Sizes], Work | None]  # None for sizes that do not go together


def _changes(sizes: Sizes, free: Sequence[str], name: str, value: int) -> list[Sizes]:
    """Changes one size alone, or with all equal sizes, as a residual connection needs."""
    equals = [x for x in free if sizes[x] == sizes[name]]
    return [{**sizes, name: value}, {**sizes, **dict.fromkeys(equals, value)}]


def shrunk(own: Sizes, start: Sizes, free: Sequence[str], measure: Measure, budget: Work) -> Sizes:
    """Halves sizes until the work fits, or none can be. Each ends near the same root of its own."""
    sizes = start
    while (work := measure(sizes)) and not work.fits(budget):
        names = sorted(
            (x for x in free if sizes[x] >= 4), key=lambda x: -math.log(sizes[x], own[x])
        )
        halved = [y for x in names for y in _changes(sizes, free, x, sizes[x] // 2)]
        if not (smaller := next(filter(measure, halved), None)):
            break
        sizes = smaller
    return sizes


def made_odd(sizes: Sizes, free: Sequence[str], measure: Measure) -> Sizes:
    """Makes as many sizes odd as it can, and also distinct while the work stays small."""
    for name in free:
        size, taken, work = sizes[name], {sizes[x] for x in free if x != name}, measure(sizes)
        odd = sorted(range(max(3, size - 3 | 1), size + 6, 2), key=lambda x: abs(x - size - 0.5))
        if work and work.fits(SMALL.times(4)):
            odd.sort(key=taken.__contains__)
        elif size > 3:
            odd.sort(key=size.__lt__)
        tries = [y for x in (*odd[:2], size * 3 // 2) for y in _changes(sizes, free, name, x)]
        sizes = next(filter(measure, tries), sizes)
    return sizes


def with_one_long(own: Sizes, small: Sizes, free: Sequence[str], measure: Measure) -> list[Sizes]:
    """Makes each of the two longest dimensions long in turn, so that loops over it repeat."""
    found = []
    for name in sorted(free, key=lambda x: -own[x])[:2]:
        others = [x for x in free if x != name]
        if own[name] > _LONG // 8 and measure(long := {**small, name: min(own[name], _LONG)}):
            work = measure(long := shrunk(own, long, others, measure, LARGE.times(1 / 4)))
            if work and work.fits(LARGE):
                found.append(long)
    return found
