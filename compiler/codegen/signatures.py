"""Says what a scheduled region computes, without naming its arrays, so that equal layers match."""

import dataclasses
from collections.abc import Collection, Hashable
from typing import Any

from ..graph.buffers import Buffer
from ..graph.nodes import Node
from ..graph.padding import Extents
from ..graph.terms import Term, walk
from ..scheduling.schedules import ScheduledRegion
from ..scheduling.tiling.epilogue_costs import EpilogueCosts

# The fields that no kernel shows: where a node came from, and where an array lies.
_OF_NODES = "origins", "serves", "subject", "description"
_OF_BUFFERS = "id", "position", "whole", "start"


class Signature:
    """Two regions with one `key` have one kernel, whose arrays correspond by their `buffers`."""

    def __init__(self, step: ScheduledRegion, extents: Extents) -> None:
        self._extents = extents
        self._parts: list[Hashable] = []  # each term, node and buffer once, after what it refers to
        self._numbers: dict[Any, tuple[type, int]] = {}
        self._described(step)
        self.key = tuple(self._parts)
        self.buffers = [x for x in self._numbers if isinstance(x, Buffer)]

    def _add(self, part: Any, description: Hashable) -> None:
        self._numbers[part] = Signature, len(self._parts)  # The tag tells it from a plain number.
        self._parts.append((type(part), description))

    def _fields(self, record: Any, hidden: Collection[str] = ()) -> Hashable:
        names = (field.name for field in dataclasses.fields(record))
        return self._described([getattr(record, x) for x in names if x not in hidden])

    def _described(self, part: Any) -> Hashable:
        if isinstance(part, tuple | list):
            return type(part), *map(self._described, part)
        if isinstance(part, Term | Node | Buffer):
            if part not in self._numbers:
                self._number(part)
            return self._numbers[part]
        if isinstance(part, EpilogueCosts):
            return part.tilings.facts, part.tilings.target
        if dataclasses.is_dataclass(part):
            return type(part), self._fields(part)
        return repr(part) if isinstance(part, float) else part  # 0.0 and -0.0 are equal.

    def _number(self, part: Term | Node | Buffer) -> None:
        if isinstance(part, Term):  # It may be too deep for recursion.
            for term in walk(part, skips=self._numbers.__contains__):
                self._add(term, self._described(term.parts))
        elif isinstance(part, Node):
            self._add(part, (self._fields(part, _OF_NODES), part.is_padded))
        else:
            digits = self._described(self._extents.get(part))
            self._add(part, (self._fields(part, _OF_BUFFERS), part.position is None, digits))
