"""The rules for operators whose sizes vary. Each keeps the padding out of its results."""

from collections.abc import Callable
from typing import Any

from ..operations.table import looked_up, registering

# A rule takes the padder, the step and its arguments. It may give `NotImplemented`, and then the
# operator is taken apart, by a composite from here if there is one.
RULES: dict[str, Callable[..., Any]] = {}
COMPOSITES: dict[str, Callable[..., Any]] = {}


def pads(names: str) -> Callable[[Any], Any]:
    return registering(RULES, names)


def composes(names: str) -> Callable[[Any], Any]:
    return registering(COMPOSITES, names)


def padding_rule_of(op: Any) -> Callable[..., Any] | None:
    return looked_up(RULES, op)


def composite_of(op: Any) -> Callable[..., Any] | None:
    return looked_up(COMPOSITES, op)
