"""Which token may come next: what the grammar accepts, narrowed by kinds and by what holds a value.

An instruction writes the next free register, unless it is guarded, and reads at least one register.
A token that is the only choice, such as a comma, is written without asking the agent.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from .code import BLANK, FLAGS, GUARD, NEGATED, OPCODE, RESULT, SOURCES, WIDTH
from .language import Language
from .program import Statement
from .table import Instruction, Kind
from .vocabulary import PREDICATES, REGISTERS, Role, Word, automaton, prior, spelling, vocabulary

# A cursor is a row of integers: these fields, then the kind of each register.
STATE, LENGTH, REGISTERS_SET, PREDICATES_SET, KINDS_SET, SLOT, DIGITS = range(7)
GUARDING, NEGATING, READS_REGISTER, ENDED, KINDS = range(7, 12)
CURSOR_WIDTH = KINDS + REGISTERS
MAX_INPUTS = 8
MAX_LENGTH = REGISTERS - MAX_INPUTS
_NONE = -1  # the slot between statements, and the kind of an operand that is not there


class Rules(NamedTuple):
    following: np.ndarray  # [state, token]
    choices: np.ndarray  # [state, n]: the tokens that the grammar accepts, then -1
    roles: np.ndarray
    values: np.ndarray
    lottery: np.ndarray  # [state, n]: a count, then those tokens, each as often as its weight
    slots: np.ndarray  # [opcode, slot]: the kinds of the result and the sources
    reads_later: np.ndarray  # [opcode, slot]: the kinds of register that later slots can read
    enabled: np.ndarray  # [opcode]
    reads: np.ndarray  # [kind]: a bit for each kind of register that such a source can read
    floats: bool
    max_length: int
    start: np.ndarray  # the cursor of an empty program


def rules_for(
    language: Language,
    input_kinds: Sequence[Kind],
    allowed: Collection[Instruction],
    max_length: int = MAX_LENGTH,
) -> Rules:
    if not isinstance(max_length, int | np.integer) or not 1 <= max_length <= MAX_LENGTH:
        raise ValueError(f"max_instructions must be from 1 to {MAX_LENGTH}, not {max_length!r}")
    words, rows = vocabulary(language.instructions), language.instructions
    following = automaton(language.parser, words)
    choices = np.full((len(following), len(words) + 1), -1, np.int32)
    weights = prior(words)
    lottery = np.zeros((len(following), weights.sum() + 1), np.int16)
    for state, row in enumerate(following):
        accepted = np.flatnonzero(row >= 0)
        choices[state, : len(accepted)] = accepted
        tickets = np.repeat(accepted, weights[accepted])
        lottery[state, : len(tickets) + 1] = len(tickets), *tickets
    slots = np.array([(row.result, *row.sources, *[_NONE] * 5)[:6] for row in rows], np.int32)
    reads = np.array([1 << Kind.WORD | 1 << kind for kind in Kind], np.int32)
    reads[Kind.ANY], reads[Kind.PREDICATE :] = 0b1111, 0
    reads_later = np.zeros_like(slots)
    for slot in reversed(range(4)):
        reads_later[:, slot] = reads_later[:, slot + 1] | reads[slots[:, slot + 1]]
    start = np.zeros(CURSOR_WIDTH, np.int32)
    start[REGISTERS_SET], start[SLOT] = len(input_kinds), _NONE
    start[KINDS_SET] = sum({1 << kind for kind in input_kinds})
    start[KINDS : KINDS + len(input_kinds)] = input_kinds
    rules = Rules(
        following,
        choices,
        np.array([word.role for word in words], np.int32),
        np.array([word.value for word in words], np.int64),
        lottery,
        slots,
        reads_later,
        np.array([row in allowed for row in rows]),
        reads,
        any(Kind.F32 in row.sources for row in allowed),
        int(max_length),
        start,
    )
    masks = np.zeros((1, len(words)), bool)
    fill_masks(rules, *blank(rules, 1), masks)
    if not masks[0, 1:].any():
        raise ValueError("the grammar, the architecture and the task's bans allow no instruction")
    return rules


# Reference counting would cost these functions more than their work does.
_OPTIONS: dict[str, Any] = {"cache": True, "_nrt": False, "forceinline": True}
_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(**_OPTIONS)


@_compiled
def _can_start(rules: Rules, cursor: np.ndarray, guarded: bool, opcode: int) -> bool:
    if not rules.enabled[opcode]:
        return False
    if rules.slots[opcode, 0] == Kind.PREDICATE and (
        guarded or cursor[PREDICATES_SET] == PREDICATES
    ):
        return False
    if rules.slots[opcode, 3] == Kind.PREDICATE and cursor[PREDICATES_SET] == 0:
        return False
    return rules.reads_later[opcode, 0] & cursor[KINDS_SET] != 0


@_compiled
def allows(rules: Rules, cursor: np.ndarray, statement: np.ndarray, token: int) -> bool:
    """`statement` is the one being written."""
    role, value, slot = rules.roles[token], rules.values[token], cursor[SLOT]
    if cursor[ENDED] or cursor[DIGITS]:
        return cursor[DIGITS] > 0 and role == Role.DIGIT
    if rules.following[cursor[STATE], token] < 0:
        return False
    if role == Role.MARK or role == Role.NOT:
        return True
    is_set = value < REGISTERS + cursor[PREDICATES_SET]
    if cursor[GUARDING]:
        return role == Role.PREDICATE and is_set
    guarded = statement[GUARD] != 0
    if slot == _NONE:
        if role == Role.END or cursor[LENGTH] == rules.max_length:
            return role == Role.END and not guarded
        if role == Role.GUARD:
            return cursor[PREDICATES_SET] > 0 and cursor[REGISTERS_SET] > rules.start[REGISTERS_SET]
        return role == Role.OPCODE and _can_start(rules, cursor, guarded, value)
    kind = rules.slots[statement[OPCODE], slot]
    if kind == Kind.PREDICATE:
        is_next = value == REGISTERS + cursor[PREDICATES_SET]
        return role == Role.PREDICATE and (is_set if slot else is_next)
    if slot == 0:
        if guarded:
            return (
                role == Role.REGISTER
                and rules.start[REGISTERS_SET] <= value < cursor[REGISTERS_SET]
            )
        return role == Role.REGISTER and value == cursor[REGISTERS_SET]
    if kind == Kind.TABLE:
        return role == Role.SPELL
    if role == Role.REGISTER:
        return value < cursor[REGISTERS_SET] and rules.reads[kind] >> cursor[KINDS + value] & 1 != 0
    if not (
        cursor[READS_REGISTER] or rules.reads_later[statement[OPCODE], slot] & cursor[KINDS_SET]
    ):
        return False
    if role == Role.WORD:
        return kind == Kind.WORD or kind == Kind.ANY
    if role == Role.FLOAT:
        return kind == Kind.F32 or (kind == Kind.ANY and rules.floats)
    return role == Role.ZERO or role == Role.SPELL


@_compiled
def _finish_statement(rules: Rules, cursor: np.ndarray, statement: np.ndarray) -> None:
    kind, row = rules.slots[statement[OPCODE], 0], statement[RESULT]
    if kind == Kind.PREDICATE:
        cursor[PREDICATES_SET] += 1
    else:
        if statement[GUARD] == 0:
            cursor[REGISTERS_SET] += 1
        elif cursor[KINDS + row] != kind:
            kind = Kind.WORD.value  # It may hold either kind now.
        cursor[KINDS + row] = kind
        cursor[KINDS_SET] |= 1 << kind
    cursor[LENGTH] += 1
    cursor[SLOT], cursor[READS_REGISTER] = _NONE, 0


@_compiled
def _write(rules: Rules, cursor: np.ndarray, statement: np.ndarray, token: int) -> None:
    role, value, slot = rules.roles[token], rules.values[token], cursor[SLOT]
    if role != Role.DIGIT:
        cursor[STATE] = rules.following[cursor[STATE], token]
    if role == Role.END:
        cursor[ENDED] = 1
    elif role == Role.GUARD or role == Role.NOT:
        cursor[GUARDING if role == Role.GUARD else NEGATING] = 1
    elif role == Role.OPCODE:
        statement[OPCODE], cursor[SLOT] = value, 0
    elif role == Role.SPELL:
        cursor[DIGITS] = 2 if rules.slots[statement[OPCODE], slot] == Kind.TABLE else 8
    elif cursor[GUARDING]:
        statement[GUARD] = 2 * value + cursor[NEGATING]
        cursor[GUARDING] = cursor[NEGATING] = 0
    elif role != Role.MARK:
        place = SOURCES + slot - 1 if slot else RESULT
        statement[place] = statement[place] << 4 | value if role == Role.DIGIT else value
        if role == Role.DIGIT:
            cursor[DIGITS] -= 1
        elif slot and (role == Role.REGISTER or role == Role.PREDICATE):
            statement[FLAGS] ^= 1 << slot - 1 | NEGATED * cursor[NEGATING]
            cursor[READS_REGISTER], cursor[NEGATING] = 1, 0
        if cursor[DIGITS] == 0:
            cursor[SLOT] += 1
            if rules.slots[statement[OPCODE], slot + 1] == _NONE:
                _finish_statement(rules, cursor, statement)


@_compiled
def advance(rules: Rules, cursor: np.ndarray, code: np.ndarray, token: Any) -> None:
    """Writes an allowed token, then those that follow without a choice, to the statement's end."""
    length = cursor[LENGTH]
    while token >= 0:
        _write(rules, cursor, code[cursor[LENGTH]], token)
        if cursor[DIGITS] or cursor[ENDED]:
            return
        count, statement = 0, code[cursor[LENGTH]]
        for choice in rules.choices[cursor[STATE]]:
            if choice < 0 or count > 1:
                break
            if allows(rules, cursor, statement, choice):
                token, count = choice, count + 1
                if cursor[SLOT] == 0 and statement[GUARD] == 0:  # Only one register is next.
                    break
        if count == 0:  # An edited grammar can lead where no register fits.
            cursor[ENDED] = 1
        leaves = rules.roles[token] != Role.MARK and rules.roles[token] != Role.END
        if count != 1 or (cursor[LENGTH] > length and leaves):
            return


@_compiled
def advance_all(
    rules: Rules, cursors: np.ndarray, codes: np.ndarray, actions: np.ndarray, wrote: np.ndarray
) -> None:
    """Writes a token to each program, and ends those for which it is forbidden."""
    for index in range(len(cursors)):
        cursor, code, token = cursors[index], codes[index], actions[index]
        length = cursor[LENGTH]
        if 0 <= token < len(rules.roles) and allows(rules, cursor, code[length], token):
            advance(rules, cursor, code, token)
        else:
            cursor[ENDED] = 1
        wrote[index] = cursor[LENGTH] > length


@_compiled
def _write_all(rules: Rules, cursor: np.ndarray, code: np.ndarray, tokens: np.ndarray) -> bool:
    for token in tokens:
        if not allows(rules, cursor, code[cursor[LENGTH]], token):
            return False
        _write(rules, cursor, code[cursor[LENGTH]], token)
    return True


def rewrite(
    rules: Rules, cursor: np.ndarray, code: np.ndarray, words: Sequence[Word], statement: Statement
) -> bool:
    """Writes a whole statement, token by token. Returns False if the mask forbids it."""
    numbers = {word.text: index for index, word in enumerate(words)}
    return _write_all(rules, cursor, code, np.array([numbers[x] for x in spelling(statement)]))


@_compiled
def fill_masks(rules: Rules, cursors: np.ndarray, codes: np.ndarray, masks: np.ndarray) -> None:
    """A program that has ended allows END, so that no mask is ever empty."""
    for index in range(len(cursors)):
        cursor, statement, count = cursors[index], codes[index, cursors[index, LENGTH]], 0
        for token in range(len(rules.roles)):
            masks[index, token] = allows(rules, cursor, statement, token)
            count += masks[index, token]
        masks[index, 0] |= count == 0


@_compiled
def _sample(rules: Rules, cursors: np.ndarray, codes: np.ndarray, seed: np.uint64) -> None:
    first_digit = 0
    while rules.roles[first_digit] != Role.DIGIT:
        first_digit += 1
    for index in range(len(cursors)):
        cursor, code = cursors[index], codes[index]
        while not cursor[ENDED]:
            seed = seed * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            draw, tickets = np.int64(seed >> np.uint64(33)), rules.lottery[cursor[STATE]]
            token = (
                first_digit + draw % 16
                if cursor[DIGITS]
                else tickets[1 + (draw * tickets[0] >> 31)]
            )
            if allows(rules, cursor, code[cursor[LENGTH]], token):
                advance(rules, cursor, code, token)


def blank(rules: Rules, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The cursors and code of empty programs."""
    codes = np.empty((count, rules.max_length + 1, WIDTH), np.uint32)
    codes[:] = BLANK
    return np.tile(rules.start, (count, 1)), codes


def sample(rules: Rules, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Random programs under the mask: their code, and the length of each."""
    cursors, codes = blank(rules, count)
    _sample(rules, cursors, codes, rng.integers(2**64, dtype=np.uint64))
    return codes, cursors[:, LENGTH].copy()
