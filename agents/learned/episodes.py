"""Programs that are written side by side, a token at a time, under the grammar's mask."""

from typing import NamedTuple

import numpy as np

from ...envs.elementwise.probes import LANES
from ...envs.elementwise.scorer import Scorer
from ...grammar import Kind, mask
from ...grammar.code import FLAGS, OPCODE, RESULT, ROWS, SOURCES, in_rows
from ...grammar.mask import DIGITS, LENGTH, SLOT
from ...grammar.vocabulary import REGISTERS, Role
from ..common.drafts import AUTHOR, UNSOLVED, Author, Draft, renamed
from .features import FEATURES, describe

HORIZON = 6  # the most instructions that the policy writes


class Observation(NamedTuple):
    """A value is an input or a statement's result. Each part has a row for each episode."""

    features: np.ndarray  # [value, feature]; the last two say whether it is unread, and the newest
    makers: np.ndarray  # [value]: the token of its opcode, or of its register for an input; or 0
    names: np.ndarray  # [value]: the token of its register
    written: np.ndarray  # [5]: the tokens of the statement so far, or 0
    position: np.ndarray  # [2]: how many statements and how many tokens of this one are done
    allowed: np.ndarray  # [token]


class Tokens:
    """The tokens that the policy uses. It leaves guards, and digits but for tables, to solvers."""

    def __init__(self, scorer: Scorer) -> None:
        roles, values = scorer.rules.roles, scorer.rules.values
        self.opcodes, self.digits, spell = (
            np.flatnonzero(roles == role) for role in (Role.OPCODE, Role.DIGIT, Role.SPELL)
        )
        self.spell = int(spell[0])
        self.rows = np.flatnonzero(np.isin(roles, [Role.REGISTER, Role.PREDICATE]))
        self.constants = np.flatnonzero(np.isin(roles, [Role.ZERO, Role.WORD, Role.FLOAT]))
        self.bits = values[self.constants]
        self.unused = np.isin(roles, [Role.END, Role.GUARD, Role.NOT])


class Episodes:
    def __init__(
        self, scorer: Scorer, inputs: np.ndarray, targets: np.ndarray, lengths: np.ndarray
    ) -> None:
        """`inputs` is [episode, input, lane] and `targets` [episode, lane]."""
        self._scorer, self._tokens, count = scorer, Tokens(scorer), len(lengths)
        self._inputs, self._targets, self._lengths = inputs, targets, lengths
        self.cursors, self.codes = mask.blank(scorer.rules, count)
        self._first = first = inputs.shape[1]
        self.values = np.zeros((count, ROWS, LANES), np.uint32)
        self.values[:, :first] = inputs
        self._features = np.zeros((count, first + HORIZON, FEATURES + 2), np.float32)
        self._makers, self._names = np.zeros((2, count, first + HORIZON), np.int64)
        self._makers[:, :first] = self._names[:, :first] = self._tokens.rows[:first]
        self._written, self._done = np.zeros((count, 6), np.int64), np.zeros(count, np.int64)
        for row in range(first):
            self._features[:, row, :FEATURES] = describe(inputs[:, row].copy(), targets, inputs)
            self._features[:, row, FEATURES] = 1

    def observe(self) -> tuple[np.ndarray, Observation]:
        """The episodes that go on, and what the policy sees of them."""
        rules, tokens, cursors = self._scorer.rules, self._tokens, self.cursors
        allowed = np.empty((len(cursors), len(rules.roles)), bool)
        mask.fill_masks(rules, cursors, self.codes, allowed)
        allowed[:, tokens.unused] = False
        opcodes = self.codes[np.arange(len(cursors)), cursors[:, LENGTH], OPCODE]
        allowed[:, tokens.spell] &= rules.slots[opcodes, cursors[:, SLOT]] == Kind.TABLE
        active = np.flatnonzero(allowed.any(1) & (cursors[:, LENGTH] < self._lengths))
        position = np.stack([cursors[:, LENGTH], self._done], 1)
        parts = (self._features, self._makers, self._names, self._written[:, :5], position, allowed)
        return active, Observation(*(part[active] for part in parts))

    def step(self, active: np.ndarray, tokens: np.ndarray) -> None:
        cursors = self.cursors[active]
        codes = self.codes[active]
        wrote = np.empty(len(active), bool)
        mask.advance_all(self._scorer.rules, cursors, codes, tokens.astype(np.int64), wrote)
        self.cursors[active], self.codes[active] = cursors, codes
        self._written[active, self._done[active]] = tokens
        self._done[active] = np.minimum(self._done[active] + 1, 5)
        if wrote.any():
            self._execute(active[wrote])

    def _execute(self, owners: np.ndarray) -> None:
        lengths = self.cursors[owners, LENGTH]
        statements, places = self.codes[owners, lengths - 1], self._first + lengths - 1
        self._scorer.interpret(in_rows(statements, owners * ROWS), self.values)
        rows = statements[:, RESULT]
        values = (
            self.values[owners, rows] * np.where(rows < REGISTERS, 1, -1).astype(np.uint32)[:, None]
        )
        features, tokens = self._features, self._tokens
        features[owners, :, -1] = 0
        for index in range(3):
            source = statements[:, SOURCES + index] * (~statements[:, FLAGS] >> index & 1)
            name = tokens.rows[source] * (~statements[:, FLAGS] >> index & 1)
            features[owners, :, -2] *= self._names[owners] != name[:, None]
        features[owners, places, FEATURES:] = 1
        features[owners, places, :FEATURES] = describe(
            values, self._targets[owners], self._inputs[owners]
        )
        self._makers[owners, places] = tokens.opcodes[statements[:, OPCODE]]
        self._names[owners, places] = tokens.rows[rows]
        self._written[owners], self._done[owners] = 0, 0

    def dictated(self, active: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The next token of each of these programs, given all of it."""
        cursors, tokens = self.cursors[active], self._tokens
        statements = codes[active, cursors[:, LENGTH].clip(max=codes.shape[1] - 1)]
        place = (cursors[:, SLOT] - 1).clip(0)
        source = statements[np.arange(len(active)), SOURCES + place].astype(np.int64)
        constant = tokens.constants[(source[:, None] == tokens.bits).argmax(1)]
        digit = tokens.digits[source >> 4 * (cursors[:, DIGITS] - 1).clip(0) & 15]
        return np.select(
            [cursors[:, SLOT] < 0, cursors[:, DIGITS] > 0, statements[:, FLAGS] >> place & 1 == 1],
            [tokens.opcodes[statements[:, OPCODE]], digit, constant],
            tokens.rows[source % ROWS],
        )

    def draft(self, index: int) -> Draft:
        lines = self.codes[index, : self.cursors[index, LENGTH]].tolist()
        rows = {words[RESULT]: self._first + at for at, words in enumerate(lines)}
        lines = [renamed(words, lambda row: rows.get(row, row)) for words in lines]
        for words in lines:
            words[AUTHOR] = Author.POLICY
        return Draft.of(self._first, lines, [UNSOLVED] * len(self._scorer.task.outputs))
