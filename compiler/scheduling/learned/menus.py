"""A choice as a table of all its options, and the steps in which a policy narrows that to one."""

from typing import Any, NamedTuple

import numpy as np

KERNEL_KINDS = ("map", "reduce", "product", "attention")
KINDS = (*KERNEL_KINDS, "cut", "layout", "parts", "finish", "block")
ACTIONS, FIELDS, CONTEXT, FIGURES = 12, 14, 34, 52
REVISION = 1  # the latest of any estimate
_OF_OPTION = 4  # what a step adds to an option's figures
SHARED = FIELDS + CONTEXT  # what a step's options have in common
OPTION = _OF_OPTION + FIGURES
OBSERVATION = len(KINDS) + SHARED + ACTIONS * OPTION


class Menu(NamedTuple):
    """Its rows are in the order of a plain estimate. Arrays have the rows last."""

    kind: str
    facts: Any  # plain data, from which the menu can be made again
    context: np.ndarray  # as logarithms
    figures: np.ndarray  # Only the cost model sees those after the first `FIGURES`.
    choices: np.ndarray  # the numbers of each row's schedule
    codes: np.ndarray  # each row's action for each field
    seconds: np.ndarray  # the estimate for the kernel, and for those that only serve it
    later_seconds: np.ndarray  # and for the kernels that it leaves work to
    branches: np.ndarray  # Rows with the same number lead to the same later choices.
    revisions: np.ndarray  # of each row's estimate. An older cost model cannot correct it.
    rule: int  # the rule's row

    @property
    def size(self) -> int:
        return len(self.seconds)

    def shown(self, rows: Any) -> np.ndarray:
        """The logarithms of their figures, by row."""
        return np.log2(1 + self.figures[:, rows].T)

    def inputs(self, rows: Any) -> np.ndarray:
        """What the cost model sees of each row."""
        figures = self.shown(rows)
        inputs = np.empty((len(figures), len(self.context) + len(self.figures)), np.float32)
        inputs[:, : len(self.context)], inputs[:, len(self.context) :] = self.context, figures
        return inputs


def menu_of(
    kind: str,
    facts: Any,
    columns: dict[str, Any],
    rule: int,
    order: np.ndarray,
) -> Menu:
    """Keeps the rows in `order`. `columns` has the fields of `Menu` that have rows."""
    rest = {"later_seconds": np.zeros(1), "branches": np.zeros(1, int)}
    rest |= {"revisions": np.zeros(1, int)} | columns
    kept: dict[str, Any] = {name: np.take(x, order, -1, mode="clip") for name, x in rest.items()}
    kept["codes"] = kept["codes"].astype(np.int8)
    numbers = np.log2(1 + np.array(facts.context, np.float32))
    return Menu(kind, facts, numbers, **kept, rule=int((order == rule).argmax()))


def stacked(*columns: Any) -> np.ndarray:
    """Each is an array, or one number for all rows."""
    table = np.empty((len(columns), max(map(np.size, columns))), np.float32)
    for n, column in enumerate(columns):
        table[n] = column
    return table


class Narrowing:
    """The rows that are left. A step fixes the next field in which they differ.

    An option is shown by the figures of its first row. It never changes: `after` gives a new one.
    """

    def __init__(self, menu: Menu, rows: np.ndarray | None = None, field: int = 0) -> None:
        self.menu = menu
        self.rows = np.arange(menu.size) if rows is None else rows
        self.is_settled, self.field = True, field
        for self.field in range(field, len(menu.codes) if len(self.rows) > 1 else 0):  # noqa: B020
            self._codes = menu.codes[self.field].take(self.rows)
            self._counts = np.bincount(self._codes, minlength=ACTIONS)
            if self._counts[self._codes[0]] < len(self.rows):
                self.is_settled = False
                break

    @property
    def row(self) -> int:
        return int(self.rows[0])

    @property
    def mask(self) -> np.ndarray:
        return self._counts > 0

    @property
    def firsts(self) -> np.ndarray:
        """The first row of each allowed action."""
        return self.rows[(self._codes == self._counts.nonzero()[0][:, None]).argmax(1)]

    @property
    def action_of_rule(self) -> int | None:
        """None once the rule's row is gone."""
        at = min(int(self.rows.searchsorted(self.menu.rule)), len(self.rows) - 1)
        return int(self._codes[at]) if self.rows[at] == self.menu.rule else None

    def after(self, action: int) -> "Narrowing":
        return Narrowing(self.menu, self.rows[self._codes == action], self.field + 1)

    def observation(self) -> np.ndarray:
        """The kind, the field, the context, and then a row of `OPTION` numbers for each action."""
        menu = self.menu
        observation = np.zeros(OBSERVATION, np.float32)
        start = len(KINDS) + FIELDS
        observation[KINDS.index(menu.kind)] = observation[len(KINDS) + self.field] = 1
        observation[start : start + len(menu.context)] = menu.context
        options = observation[start + CONTEXT :].reshape(ACTIONS, OPTION)
        firsts = self.firsts
        (actions,) = self._counts.nonzero()
        total = menu.seconds[firsts] + menu.later_seconds[firsts]
        options[actions, 0] = 1
        options[actions, 2] = np.log2(total / total.min())
        options[actions, 3] = np.log2(self._counts[actions])
        figures = menu.shown(firsts)[:, :FIGURES]
        options[actions, _OF_OPTION : _OF_OPTION + figures.shape[1]] = figures
        if (action := self.action_of_rule) is not None:
            options[action, 1] = 1
        return observation
