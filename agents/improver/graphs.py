"""A draft as a graph: what each row reads, and the draft with one row made in another way."""

from collections.abc import Sequence

from ...envs.elementwise.scorer import Scorer
from ...grammar.code import FLAGS, OPCODE, SOURCES
from ..common.drafts import Constant, Draft, line, reads, renamed


def operands(draft: Draft, row: int) -> list[int]:
    """The rows that a row reads."""
    words = draft.lines[row - draft.inputs].tolist() if row >= draft.inputs else None
    return [words[place] for place in reads(words)] if words else []


def opcode_of(draft: Draft, row: int) -> int:
    return int(draft.lines[row - draft.inputs, OPCODE])


def is_test(scorer: Scorer, draft: Draft, row: int) -> bool:
    return row >= draft.inputs and scorer.is_test[opcode_of(draft, row)]


def nearby(draft: Draft, row: int, count: int) -> list[int]:
    """The rows that it is made from, the closest first."""
    found = [row]
    for known in found:
        found += [x for x in dict.fromkeys(operands(draft, known)) if x not in found]
        if len(found) > count:
            break
    return found[1 : count + 1]


def independent(draft: Draft, row: int) -> list[int]:
    """The rows that do not need this one."""
    needing = {row}
    for later in range(row + 1, draft.rows):
        needing.update([later] * any(x in needing for x in operands(draft, later)))
    return [x for x in range(draft.rows) if x not in needing]


def cleaned(scorer: Scorer, draft: Draft) -> Draft:
    """Trimmed, and with no copies but of a constant that is a result."""
    move, draft = scorer.opcode("MOV"), draft.trimmed()
    lines, copied = [], dict[int, int]()
    for row, words in enumerate(draft.lines.tolist(), draft.inputs):
        words = renamed(words, lambda source: copied.get(source, source))
        lines.append(words)
        if words[OPCODE] == move:
            copied[row] = Constant(words[SOURCES]) if words[FLAGS] & 1 else words[SOURCES]
    results = [x if isinstance(y := copied.get(x, x), Constant) else y for x in draft.results]
    return Draft.of(draft.inputs, lines, results).trimmed()


def with_line(draft: Draft, row: int, words: Sequence[int]) -> Draft:
    lines = draft.lines.copy()
    lines[row - draft.inputs] = words
    return Draft.of(draft.inputs, lines, draft.results)


def spliced(scorer: Scorer, draft: Draft, root: int, leaves: Sequence[int], part: Draft) -> Draft:
    """With `part` in place of a row. Its inputs are the leaves, which are rows or constants."""
    names = [*leaves, *range(draft.rows, draft.rows + len(part.lines))]
    added = [renamed(words, names.__getitem__) for words in part.lines.tolist()]
    whole = Draft.of(draft.inputs, draft.lines.tolist() + added, draft.results)
    move = line(scorer.opcode("MOV"), 0, names[part.results[0]])
    return cleaned(scorer, with_line(whole, root, move))
