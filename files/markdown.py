"""Tables in Markdown."""

import re
from collections.abc import Iterable, Sequence

_UNITS = [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"), (1e-12, "ps")]


def markdown_table(
    head: Sequence[str], rows: Iterable[Sequence[object]], aligned: bool = False
) -> str:
    """If `aligned`, it also reads well in a terminal."""
    lines = [
        [re.sub(r"[\x00-\x1f]", " ", str(cell)).replace("|", r"\|") for cell in cells]
        for cells in (head, *rows)
    ]
    widths = [max(map(len, column)) * aligned for column in zip(*lines, strict=True)]
    first, *rest = (f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
    rule = "".join("|" + "-" * max(3, width + 2) for width in widths) + "|"
    return "\n".join([first, rule, *rest])


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in _UNITS if seconds >= pair[0]), _UNITS[-1])
    return f"{seconds / scale:.3g} {unit}"
