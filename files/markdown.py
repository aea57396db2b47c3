"""Tables in Markdown."""

import re
from collections.abc import Iterable, Sequence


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
