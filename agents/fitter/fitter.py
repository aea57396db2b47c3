"""Keeps the most exact formulas of each cost for one output, and breeds from them."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...envs.elementwise.closeness import NEAR_MISS
from ...envs.elementwise.probes import Probes
from ...envs.elementwise.scorer import Scorer
from ...envs.tasks.types import FloatType
from ...grammar import Kind
from ...grammar.code import OPCODE
from ..common.drafts import Constant, Draft
from ..common.search import Search
from .formulas import Formula, Node, Operand, as_draft, flatten, graph
from .least_squares import LeastSquares
from .moves import Moves, multiply_add

_BROOD, _KEPT = 384, 5  # formulas in a generation, and those kept of each cost
_MOST_CONSTANTS = 12
# The limit of each fresh start, since long formulas crowd out short ones.
_LENGTHS = (9, 14, 7, 24, 8)
# Generations without a gain, after which it starts afresh. Most starts that succeed do so soon.
_FIRST_PATIENCE, _PATIENCE = 5, 15
_MARGIN = 0.9  # of the tolerance, which leaves room for other inputs and a GPU's approximations


class Member(NamedTuple):
    error: float
    shape: tuple[int, ...]
    cycles: float
    root: Node


def _leaves(scorer: Scorer, kind: Kind, inputs: Sequence[Node]) -> list[Node]:
    leaves = []
    for node, type_ in zip(inputs, scorer.task.inputs, strict=True):
        convert = scorer.opcode("I2F" if type_.cuda == "int" else "I2F.U32")
        if type_.kind == kind:
            leaves.append(node)
        elif (type_.kind, kind) == (Kind.WORD, Kind.F32) and convert >= 0:
            leaves.append(Node(convert, (node,)))
    return leaves


def suits(scorer: Scorer, output: int) -> bool:
    """Whether an output is a float that float arithmetic on the inputs may give."""
    type_, inputs = scorer.task.outputs[output], [Node(-1)] * len(scorer.task.inputs)
    if not isinstance(type_, FloatType) or multiply_add(scorer, type_.kind) < 0:
        return False
    own = any(x.kind == type_.kind for x in scorer.task.inputs)
    return own or scorer.task.is_tolerant and bool(_leaves(scorer, type_.kind, inputs))


def _spread(scorer: Scorer, count: int) -> Probes:
    """Held-out inputs that cover the first input's range evenly, its ends included."""
    words, type_ = scorer.held_out.inputs, scorer.task.inputs[0]
    values = type_.values(words[0]).reshape(words.shape[1], -1)[:, 0].astype(float)
    values = np.nan_to_num(values, posinf=1e39, neginf=-1e39)
    order = np.argsort(values, kind="stable")
    by_rank = np.linspace(0, len(order) - 1, count // 4).astype(int)
    wanted = np.linspace(values.min(), values.max(), count - len(by_rank))
    by_value = np.searchsorted(values[order], wanted).clip(max=len(order) - 1)
    if len(np.unique(by_value)) < count // 4:  # The range is too wide to cover evenly.
        by_value = np.linspace(0, len(order) - 1, len(wanted) + 2).astype(int)[1:-1]
    return scorer.held_out.take(order[np.concatenate([by_rank, by_value])])


class Fitter:
    def __init__(self, search: Search, output: int, accept: Callable[[Draft], bool]) -> None:
        """`accept` gets each formula that fits, and says whether it held."""
        self.search, self.scorer, self.output, self._accept = search, search.scorer, output, accept
        scorer, type_ = search.scorer, search.task.outputs[output]
        assert isinstance(type_, FloatType)
        self._type = type_
        self._arities = [len(row.sources) for row in scorer.language.instructions]
        self._inputs = [Node(~index) for index in range(len(search.task.inputs))]
        self._rng = random.Random(int(search.rng.integers(2**63)))
        sizes = abs(search.task.inputs[0].values(scorer.held_out.inputs[0]).astype(float))
        leaves = _leaves(scorer, type_.kind, self._inputs)
        self._moves = Moves(
            scorer, type_.kind, leaves, float(np.nanmedian(sizes)) or 1.0, self._rng
        )
        self._coarse = LeastSquares(search, output, type_, _spread(scorer, 64))
        self._fine_points = _spread(scorer, 256)
        self._members: dict[float, list[Member]] = {}
        self._refined: dict[tuple[int, ...], float] = {}
        self._grown: set[tuple[int, ...]] = set()
        self._noted: dict[float, float] = {}
        self._level, self._idle, self._patience = math.inf, 0, _FIRST_PATIENCE
        self._ancestor: Member | None = None  # the best right formula, or the user's
        self.bound, self._pruned = math.inf, False
        self._lengths = itertools.cycle(_LENGTHS)
        self._longest = next(self._lengths)
        with search.unbudgeted():  # Compiled now, so that it does not count as searching.
            self._coarse.fit(
                [self._flat(Node(multiply_add(scorer, type_.kind), (leaves[0], 1.0, 0.0)))], 1
            )

    def _flat(self, root: Node) -> Formula:
        return flatten(root, len(self._inputs), self.scorer.model)

    def _root(self, formula: Formula) -> Node:
        values = dict(zip(formula.places, formula.constants, strict=True))

        def constant(index: int, word: int) -> Operand:
            return values.get((index, word), Constant(formula.lines[index][word]))

        return graph(formula.lines, self._inputs, constant, self._arities)[-1]

    def _root_of_draft(self, draft: Draft, row: int) -> Node:
        lines, slots, type_ = draft.lines.tolist(), self.scorer.rules.slots, self._type

        def constant(index: int, word: int) -> Operand:
            bits = lines[index][word]
            values = type_.values(np.array([bits], np.uint32)).ravel()
            is_float = slots[lines[index][OPCODE], word - 3] == type_.kind
            return float(values[0]) if is_float and np.ptp(values) == 0 else Constant(bits)

        return graph(lines, self._inputs, constant, self._arities)[row]

    def start_from(self, draft: Draft, row: int, right: bool) -> None:
        """Breeds from the formula in a row of the user's program, or of the best so far."""
        if row >= draft.inputs:
            root = self._root_of_draft(draft, row)
            formula = self._flat(root)
            self._ancestor = Member(0, formula.shape, formula.cycles, root)
            if not right:
                self._admit(*self._coarse.fit([formula], 20)[:2])

    def fit(self, drafts: Sequence[Draft]) -> list[tuple[Draft, float, bool]]:
        """Fits programs that end in their result. Gives each, its closeness and if it held."""
        truths = self.scorer.is_test
        ends = [x.rows - 1 - int(truths[x.lines[::-1, OPCODE]].argmin()) for x in drafts]
        formulas = [self._flat(self._root_of_draft(*x)) for x in zip(drafts, ends, strict=True)]
        formulas, errors, _ = self._coarse.fit(formulas, 12)
        errors[[truths[x.lines[-1][OPCODE]] for x in formulas]] = np.inf
        before = self._ancestor
        self._admit(formulas, errors)
        held = self._ancestor.shape if self._ancestor and self._ancestor is not before else None
        return [
            (self._draft(x), 1 if x.shape == held else self._closeness(error), x.shape == held)
            for x, error in zip(formulas, errors, strict=True)
        ]

    def breed(self) -> None:
        rng, members = self._rng, self._members
        for cost, group in list(members.items()):
            members[cost] = [x for x in group if x.cycles <= self.bound]
            if not members[cost]:
                del members[cost]
        costs = sorted(members)
        errors = np.array([members[cost][0].error for cost in costs])
        front = errors <= 2 * np.minimum.accumulate(errors)
        groups = [members[cost] for cost, good in zip(costs, front, strict=True) if good]
        groups += groups[len(groups) // 2 :] + ([[self._ancestor]] * 2 if self._ancestor else [])
        roots = []
        for member in (x for group in groups for x in group[:2]):
            if member.shape not in self._grown and len(roots) < _BROOD // 3:
                self._grown.add(member.shape)
                roots += self._moves.grown(member.root)
        while len(roots) < _BROOD:
            if not groups or rng.random() < (0.3 if self._idle else 0.7):
                roots.append(self._moves.fresh())
            else:
                group = rng.choice(groups)
                roots.append(self._moves.changed(group[int(len(group) * rng.random() ** 2)].root))
        brood = list(filter(self._is_usable, map(self._flat, roots)))
        brood, errors, _ = self._coarse.fit(brood, 6)
        # Only those that may come to matter get the rest of their steps.
        margins = errors / np.array([self._to_beat(x.cost) for x in brood])
        chosen = np.argsort(margins, kind="stable")[: _BROOD // 4].tolist()
        brood, errors, _ = self._coarse.fit([brood[index] for index in chosen], 14)
        self._admit(brood, errors)
        self._age()
        while self._ancestor and not self._pruned and self.search.goes_on():
            self._prune(self._ancestor)

    def _prune(self, member: Member) -> None:
        """Tries the best formula without each instruction, and without each two."""
        self._pruned, once = True, self._moves.shortened(member.root)
        roots = once + [x for root in once for x in self._moves.shortened(root)]
        formulas = {
            x.shape: x for x in map(self._flat, roots) if x.lines and x.cycles <= self.bound
        }
        longest, self._longest = self._longest, self.scorer.rules.max_length
        self._admit(*self._coarse.fit(list(formulas.values())[:_BROOD], 30)[:2])
        self._longest = longest

    def _is_usable(self, formula: Formula) -> bool:
        short = 0 < len(formula.lines) <= min(self._longest, self.scorer.rules.max_length)
        return short and formula.cycles <= self.bound and len(formula.constants) <= _MOST_CONSTANTS

    def _to_beat(self, cost: float) -> float:
        errors = [group[0].error for own, group in self._members.items() if own <= cost]
        return min(errors, default=1e30) + 1e-9

    def _age(self) -> None:
        level, self._idle = self._to_beat(math.inf), self._idle + 1
        if level < 0.8 * self._level:
            self._level, self._idle = level, 1
        if self._idle > self._patience:
            self._patience = min(_PATIENCE, self._patience + _FIRST_PATIENCE)
            self._members, self._level, self._idle = {}, math.inf, 0
            self._longest, self._grown = next(self._lengths), set()

    def _admit(self, formulas: list[Formula], errors: np.ndarray) -> None:
        promising = []
        for formula, error in zip(formulas, errors.tolist(), strict=True):
            if not (error < 1e11 and self._is_usable(formula)):
                continue
            group, shape = self._members.setdefault(formula.cost, []), formula.shape
            if error < 1 and error < 0.8 * self._refined.get(shape, math.inf):
                promising.append((formula.cycles, error, formula))
            twins = [x for x in group if x.shape == shape or abs(x.error - error) < 0.02 * error]
            outclassed = len(group) == _KEPT and group[-1].error < error
            if outclassed or any(x.error <= error for x in twins):
                continue
            new = Member(error, shape, formula.cycles, self._root(formula))
            others = (x for x in group if x not in twins)
            group[:] = sorted([*others, new], key=lambda member: member.error)[:_KEPT]
            if error > 0.5 and error <= self._to_beat(formula.cost):
                self._note(formula, error)
        promising = sorted(promising, key=lambda entry: entry[:2])[:12]
        self._refined |= {formula.shape: error for _, error, formula in promising}
        if promising:
            self._refine([formula for *_, formula in promising])

    def _refine(self, formulas: list[Formula]) -> None:
        """Aims at the largest error, on more points and on the counterexamples so far."""
        parts = zip(self._fine_points, self.scorer.probes, strict=True)
        points = Probes(*(np.concatenate(pair, -1) for pair in parts))
        fine = LeastSquares(self.search, self.output, self._type, points)
        formulas, _, worst = fine.fit(fine.fit(formulas, 10)[0], 25, power=3)
        for formula, error in zip(formulas, worst.tolist(), strict=True):
            if error < _MARGIN and formula.cycles <= self.bound:
                for form in self._roundings(fine, formula, error):
                    if self._accept(self._draft(form)):
                        self._ancestor = Member(error, form.shape, form.cycles, self._root(form))
                        self.bound = min(self.bound, formula.cycles - 1e-3)
                        self._pruned = False
                        break

    def _roundings(self, fine: LeastSquares, formula: Formula, error: float) -> list[Formula]:
        """Round constants come first if they do as well: an exact task may need them."""
        given = formula.constants
        rounded = ([float(f"{round(x, n + 2):.{n}g}") + 0.0 for x in given] for n in range(1, 6))
        forms = [formula._replace(constants=constants) for constants in rounded]
        worst = fine.fit(forms, 1)[2]
        good = [
            x for x, y in zip(forms, worst, strict=True) if y <= min(_MARGIN, 1.1 * error + 0.01)
        ]
        return [*good[:1], formula]

    def _draft(self, formula: Formula) -> Draft:
        return as_draft(self.scorer, formula, self.output, self._type)

    def _closeness(self, error: float) -> float:
        """From 0 at a million tolerances or more, to a near miss at one."""
        return NEAR_MISS * min(1, max(0, 1 - math.log10(max(error, 1)) / 6)) if error >= 0 else 0

    def _note(self, formula: Formula, error: float) -> None:
        """Shows the report the cheap formulas that miss the tolerance."""
        if error < 0.9 * self._noted.get(formula.cost, math.inf):
            self._noted[formula.cost], draft = error, self._draft(formula)
            candidate = draft.candidate(self.scorer)
            self.search.near(candidate, self._closeness(error) / len(draft.results))
            if candidate is not None and not draft.unsolved and error < 100:
                error = self.scorer.largest_error(candidate)
                self.search.note(self.scorer.program(candidate), error, draft.cost(self.scorer))
