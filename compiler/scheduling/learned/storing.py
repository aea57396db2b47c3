"""Facts as JSON, and back."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....files import FileError
from ...graph.problems import Contraction, Window
from ..loops import Schedule
from ..tiling.epilogue_costs import EpilogueCost
from ..tiling.listing import MatmulFacts, Side
from .estimated import Estimates
from .matmuls import AttentionFacts, TilingFacts
from .questions import Question
from .works import Lie, WorkFacts

_TAGS = {
    "work": WorkFacts,
    "product": TilingFacts,
    "attention": AttentionFacts,
    "estimates": Estimates,
    "question": Question,
}


def as_json(facts: Any) -> list[Any]:
    return [next(tag for tag, kind in _TAGS.items() if isinstance(facts, kind)), *facts]


def _frozen(x: Any) -> Any:
    return tuple(map(_frozen, x)) if isinstance(x, list) else x


def _contraction(fields: Any) -> Contraction:
    problem = Contraction(*fields)
    return problem._replace(windows=tuple(Window(*x) for x in problem.windows))


def from_json(fields: list[Any]) -> Any:
    tag, *rest = _frozen(fields)
    if tag == "work":
        *numbers, down, along, rule = rest
        rest = [*numbers, Lie(*down), Lie(*along), Schedule(*rule)]
    elif tag == "product":
        (problem, a, b, *flags), combines, epilogue_costs = rest
        known = tuple((key, EpilogueCost(*x)) for key, x in epilogue_costs)
        facts = MatmulFacts(_contraction(problem), Side(*a), Side(*b), *flags)
        if facts.unfolding:
            facts = facts._replace(unfolding=_contraction(facts.unfolding))
        rest = [facts, combines, known]
    return _TAGS[tag](*rest)


@contextlib.contextmanager
def whole(path: Path) -> Iterator[None]:
    """Within it, a missing or misshapen field is the file's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise FileError(f"{path} is damaged: {error!r}") from None
