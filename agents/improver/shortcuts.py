"""Proposes one instruction, or none, in place of a row. The samples then say whether it will do."""

import itertools
from collections.abc import Iterator

import numpy as np

from ...envs.elementwise.scorer import Scorer
from ...grammar import Kind
from ...grammar.code import FLAGS, OPCODE, SOURCES
from ..common.drafts import AUTHOR, Author, Constant, Draft, line, reads
from .graphs import is_test, nearby, opcode_of, spliced
from .samples import Values

_NEAR = 6
_LOGIC = ("LOP.AND", "LOP.OR", "LOP.XOR")
# The rows whose result is a dot product, with the type of the parts of each factor.
_DOTS = {"IDP.4A.U8.U8": "u1", "IDP.4A.U8.S8": "u1", "IDP.4A.S8.S8": "i1"}
_DOTS |= {"IDP.2A.U16.U8": "<u2", "IDP.2A.S16.S8": "<i2"}


def copies(scorer: Scorer, values: Values, row: int) -> Iterator[list[int]]:
    """A constant, or a value that there is already."""
    draft, own = values.draft, values[row]
    words = draft.lines[row - draft.inputs].tolist()
    given = [Constant(words[SOURCES + at]) for at in range(3) if words[FLAGS] >> at & 1]
    equal = [x for x in range(row) if values[x][0] == own[0] and (values[x] == own).all()]
    for source in (Constant(own[0]), *equal, *nearby(draft, row, _NEAR), *given[:2]):
        if isinstance(source, Constant) or not is_test(scorer, draft, source):
            yield line(scorer.opcode("MOV"), Author.SOLVER, source)


def plainer(scorer: Scorer, draft: Draft, row: int) -> Iterator[list[int]]:
    """The line with one operand fewer: as a plain logic instruction, or with zero in its place."""
    opcode, author = opcode_of(draft, row), int(draft.lines[row - draft.inputs, AUTHOR])
    operands, slots = draft.operands(row), scorer.rules.slots[opcode]
    if opcode == scorer.opcode("LOP3.LUT"):
        for name, pair in itertools.product(_LOGIC, itertools.combinations(operands[:3], 2)):
            if scorer.opcode(name) >= 0:
                yield line(scorer.opcode(name), author, *pair)
    rows = [at for at, x in enumerate(operands) if not isinstance(x, Constant)]
    for at in rows * (len(rows) > 1):
        if slots[1 + at] != Kind.PREDICATE:
            yield line(opcode, author, *operands[:at], Constant(0), *operands[at + 1 :])


def rewirings(scorer: Scorer, draft: Draft, row: int) -> Iterator[list[int]]:
    """The same instruction on an earlier form of an operand, or another on the same operands."""
    words, slots = draft.lines[row - draft.inputs].tolist(), scorer.rules.slots
    for at in reads(words):
        old = words[at]
        for new in nearby(draft, old, 3):
            if is_test(scorer, draft, new) == is_test(scorer, draft, old):
                yield [*words[:at], new, *words[at + 1 :]]
    alike = (slots == slots[words[OPCODE]]).all(1) & scorer.rules.enabled
    for opcode in np.flatnonzero(alike & (scorer.costs < scorer.costs[words[OPCODE]])).tolist():
        yield [opcode, Author.SOLVER, *words[AUTHOR + 1 :]]


def reciprocals(scorer: Scorer, draft: Draft, row: int) -> Iterator[Draft]:
    """A float quotient as a product."""
    words, table = draft.lines[row - draft.inputs].tolist(), scorer.language.instructions
    if table[words[OPCODE]].name.startswith("FDIV") and scorer.opcode("MUFU.RCP") >= 0:
        leaves = draft.operands(row)[:2]
        lines = [
            line(scorer.opcode("MUFU.RCP"), Author.SOLVER, 1),
            line(scorer.opcode("FMUL"), Author.SOLVER, 0, 2),
        ]
        yield spliced(scorer, draft, row, leaves, Draft.of(2, lines, [3]))


def products(scorer: Scorer, values: Values, row: int, lanes: np.ndarray) -> Iterator[list[int]]:
    """Shifts, fields and quotients as products, which run beside the integer unit.

    They must give the row's values on the samples that `lanes` picks.
    """
    draft, goal = values.draft, values[row][lanes]
    if scorer.rules.slots[opcode_of(draft, row), 0] != Kind.WORD or len(goal) < 32:
        return
    near = [x for x in nearby(draft, row, _NEAR) if not is_test(scorer, draft, x)]
    for source, addend in itertools.product(near, [None, *near]):
        x, rest = values[source][lanes], goal if addend is None else goal - values[addend][lanes]
        for name, factor, offset in (*_dots(x, rest), *_high_products(x, rest)):
            if addend is None or not offset:
                last = [Constant(offset) if addend is None else addend]
                plain = name.startswith("IMAD.HI") and last == [0] and addend is None
                opcode = scorer.opcode(name.replace("IMAD", "IMUL") if plain else name)
                if opcode >= 0:
                    yield line(opcode, Author.SOLVER, source, Constant(factor), *last * (not plain))


def _dots(x: np.ndarray, goal: np.ndarray) -> Iterator[tuple[str, int, int]]:
    signed_goal = (goal - goal[0]).view(np.int32)
    for name, type_ in _DOTS.items():
        parts = x.view(type_).reshape(len(x), -1).astype(np.int64)
        parts -= parts[0]
        weights = np.rint(np.linalg.lstsq(parts[:64], signed_goal[:64])[0]).astype(np.int64)
        low = -128 * name.endswith("S8")
        are_bytes = low <= weights.min() and weights.max() < low + 256
        if are_bytes and (parts @ weights == signed_goal).all():
            offset = int(goal[0]) - int(x[:1].view(type_).astype(np.int64) @ weights)
            yield name, int.from_bytes(weights.astype(np.uint8).tobytes(), "little"), offset % 2**32


def _high_products(x: np.ndarray, goal: np.ndarray) -> Iterator[tuple[str, int, int]]:
    """The factor lies above each ratio, and the roundest in the gap is likeliest to hold."""
    sizes, results = x[x > 0].astype(float), goal[x > 0].astype(float)
    low = (results * 2**32 / sizes).max(initial=0)
    high = ((results + 1) * 2**32 / sizes).min(initial=2**32)
    if 0 < low < high:
        steps = (1 << bits for bits in range(31, -1, -1))
        factor = next(
            (n for n in (-(-int(np.ceil(low)) // step) * step for step in steps) if n < high), 0
        )
        if factor:
            yield "IMAD.HI.U32", factor, 0
