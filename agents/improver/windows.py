"""A window is a row of a draft, and some earlier ones from which it can be made.

It is a small task of its own. Its inputs have the values that they have in the draft, and for a
float its tolerance is the error that the draft can still take on each sample.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...envs.elementwise.probes import LANES, Probes, exact_windows, windows_between
from ...envs.elementwise.scorer import Candidate, Scorer
from ...envs.speed.costs import CostModel
from ...envs.tasks.task import Task
from ...envs.tasks.types import BF16, F16, F32, S32, U32, BF16x2, F16x2, FloatType, WordType
from ...grammar import Kind
from ...grammar.code import FLAGS, OPCODE, SOURCES
from ..common.drafts import Constant, Draft, line, reads, renamed
from .graphs import is_test, operands, spliced, with_line
from .samples import Values

MOST_LEAVES = 4
_HELD_OUT, _NEIGHBOURS = 1024, 8
_PAIRS: dict[int, FloatType] = {Kind.F32: F32(), Kind.F16X2: F16x2(), Kind.BF16X2: BF16x2()}
_SINGLES: dict[int, FloatType] = {Kind.F32: F32(), Kind.F16X2: F16(), Kind.BF16X2: BF16()}


class Window(NamedTuple):
    root: int
    leaves: tuple[int, ...]  # rows, or constants

    def inside(self, draft: Draft) -> list[int]:
        found, known = [self.root], {self.root, *self.rows}
        for row in found:
            found += (new := set(operands(draft, row)) - known)
            known |= new
        return sorted(found)

    @property
    def rows(self) -> list[int]:
        return [x for x in self.leaves if not isinstance(x, Constant)]

    def part(self, draft: Draft) -> Draft:
        """The lines within it, as a draft on its leaves."""
        inside = self.inside(draft)
        names = {x: at for at, x in enumerate(self.leaves) if not isinstance(x, Constant)}
        names |= {x: at for at, x in enumerate(inside, len(self.leaves))}
        lines = draft.lines[np.array(inside) - draft.inputs].tolist()
        lines = [renamed(words, names.__getitem__) for words in lines]
        return Draft.of(len(self.leaves), lines, [names[self.root]])

    def rest(self, scorer: Scorer, draft: Draft) -> list[int]:
        """The opcodes that stay if the root is made from the leaves in another way."""
        move = line(scorer.opcode("MOV"), 0, Constant(0))
        kept = with_line(draft, self.root, move).trimmed(*self.rows)
        return [x for x in kept.lines[:, OPCODE].tolist() if x != move[OPCODE]]

    def replaced(self, scorer: Scorer, draft: Draft, part: Draft) -> Draft:
        return spliced(scorer, draft, self.root, self.leaves, part)


def cuts(
    scorer: Scorer, draft: Draft, root: int, rng: np.random.Generator | None = None
) -> Iterator[Window]:
    """Ever larger windows. Without `rng` it always opens the latest leaf, which finds necks."""
    leaves = {root}
    while inner := sorted(x for x in leaves if x >= draft.inputs):
        tests = [x for x in inner if is_test(scorer, draft, x)]
        if tests:
            opened = tests[0]
        else:
            opened = inner[-1] if rng is None or rng.random() < 0.5 else int(rng.choice(inner))
        leaves = leaves - {opened} | set(operands(draft, opened))
        if 0 < len(leaves) <= MOST_LEAVES and not any(is_test(scorer, draft, x) for x in leaves):
            yield Window(root, tuple(sorted(leaves)))


def constants_within(scorer: Scorer, draft: Draft, window: Window) -> list[Constant]:
    """Those that enumeration would not think of."""
    lines = window.part(draft).lines.tolist()
    places = (
        (x, at) for x in lines for at in range(3) if scorer.rules.slots[x[OPCODE], 1 + at] >= 0
    )
    numbers = {words[SOURCES + at] for words, at in places if words[FLAGS] >> at & 1}
    return [Constant(x) for x in sorted(numbers) if 32 < x < 2**32 - 1]


def kinds_of(scorer: Scorer, draft: Draft) -> list[int]:
    """What each row holds: what made it, or else what reads it."""
    slots, lines = scorer.rules.slots.tolist(), draft.lines.tolist()
    kinds = [int(x.kind) for x in scorer.task.inputs] + [slots[x[OPCODE]][0] for x in lines]
    for row, type_ in zip(draft.results, scorer.task.outputs, strict=True):
        kinds[row] = kinds[row] or type_.kind
    for row, words in reversed(list(enumerate(lines, draft.inputs))):
        for place in reads(words):
            kind = slots[words[OPCODE]][1 + place - SOURCES]
            kind = (
                kinds[row] if words[OPCODE] == scorer.opcode("SEL") and kind == Kind.ANY else kind
            )
            kinds[words[place]] = kinds[words[place]] or kind * (kind in _PAIRS)
    return kinds


def type_of(kind: int, words: np.ndarray, is_single: bool = False) -> WordType:
    if kind in _PAIRS:
        return (_SINGLES if is_single else _PAIRS)[kind]
    return S32() if abs(words.view(np.int32).astype(float)).max() < words.max() else U32()


class WindowScorer(Scorer):
    """Scores drafts of one window at a time, by their cost within the whole program."""

    def __init__(self, whole: Scorer) -> None:
        vars(self).update(vars(whole), interpret=whole.interpret)
        self._has_room = False

    def aim(
        self,
        values: Values,
        window: Window,
        types: Sequence[WordType],
        model: CostModel,
        columns: np.ndarray,
        rng: np.random.Generator,
        room: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        """`types` are those of the leaves and then the root, and `columns` the samples to use."""
        *inputs, output = types
        leaves = [
            np.full_like(values[0], x) if isinstance(x, Constant) else values[x]
            for x in window.leaves
        ]
        own, self._has_room = values[window.root], room is not None
        if room is None or not isinstance(output, FloatType):
            windows = exact_windows(own)
        else:
            windows = windows_between(output, *room)
            if len(inputs) == 1:
                columns = _tightest(inputs[0], leaves[0], output, room, columns)
        probes = Probes(
            np.array(leaves), own[None], np.array([windows], np.int64).astype(np.uint32)
        )
        self.task = Task(lambda *_: None, inputs, [output], atol=float(self._has_room))
        self.model, self.cycles = model, model.cycles
        self.floating = np.array([output.kind == Kind.F32])
        self.hold_out(
            probes.take(np.resize(columns, max(_HELD_OUT, -(-len(columns) // LANES) * LANES))), rng
        )

    def wanted(self, probes: Probes, output: int) -> np.ndarray:
        if self._has_room:
            return np.mean(self._ends(probes), 0)
        return self.task.outputs[output].values(probes.targets[output])

    def allowance(self, probes: Probes, output: int) -> np.ndarray | None:
        low, high = self._ends(probes)
        return np.maximum((high - low) / 2, 1e-30)

    def _ends(self, probes: Probes) -> list[np.ndarray]:
        type_, (low, span, half_low, half_span) = self.task.outputs[0], probes.windows[0]
        assert isinstance(type_, FloatType)
        pairs = [(half_low, half_span), (low, span)] if type_.bits == 16 else [(low, span)]
        pairs = pairs[: len(type_.fields)]
        ranks = (
            np.stack([(x + y * end).view(np.int32) >> 32 - type_.bits for x, y in pairs], -1)
            for end in (0, 1)
        )
        return [
            type_.decode(type_.unrank(x.astype(np.int64))).reshape(-1, *type_.shape) for x in ranks
        ]

    def largest_error(self, candidate: Candidate) -> float:
        return 0.0


def _tightest(
    leaf: WordType,
    words: np.ndarray,
    root: FloatType,
    room: tuple[np.ndarray, np.ndarray],
    columns: np.ndarray,
) -> np.ndarray:
    """Among samples with nearly the same leaf, the one whose other inputs leave least room."""
    if root.shape or len(columns) < _NEIGHBOURS * _HELD_OUT // 4:
        return columns
    low, high = (root.decode(root.unrank(x[columns])) for x in room)
    order = np.argsort(leaf.values(words[columns]).reshape(len(columns), -1)[:, 0], kind="stable")
    groups = np.resize(order, (-(-len(order) // _NEIGHBOURS), _NEIGHBOURS))
    best = groups[np.arange(len(groups)), (high - low)[groups].argmin(1)]
    return columns[np.r_[order[[0, -1]], best]]
