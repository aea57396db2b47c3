"""The docs' generated tables. `python -m ptxgym.benchmarks.tables PAGES` brings them up to date."""

import re
import sys
from pathlib import Path

from ..files import read_text, write_text
from ..grammar import TABLE, Kind
from .suites import by_choice, recorded, table


def _results(name: str) -> str:
    results = recorded(name)
    layout = by_choice if name in ("conv", "gemm-tiles") else table
    return f"{results['device']}:\n\n{layout(results)}"


def _search() -> str:
    results = recorded("search")
    times: dict[str, list[float | None]] = {}
    for row in results["rows"]:
        times.setdefault(row["task"], []).append(row["seconds_to_solve"])
    lines = [f"{results['device']}:", "", "| Task | PPO | Random |", "|---|---|---|"]
    for task, pair in times.items():
        lines.append(
            f"| {task} | {' | '.join('no' if x is None else f'{x:.1f} s' for x in pair)} |"
        )
    solved = (sum(x is not None for x in column) for column in zip(*times.values(), strict=True))
    return "\n".join([*lines, f"| **Solved** | {' | '.join(f'**{n}**' for n in solved)} |"])


def _instructions() -> str:
    lines = ["| Opcode | Result | Sources | Cost | From | PTX |", "|---|---|---|---|---|---|"]
    for row in TABLE:
        result, *sources = (Kind(kind).name.lower() for kind in (row.result, *row.sources))
        ptx = (row.immediate_ptx or row.ptx).replace("$", "")
        lines.append(
            f"| `{row.name}` | {result} | {', '.join(sources)} | {row.cost:g} "
            f"| sm_{row.arch} | `{ptx}` |"
        )
    return "\n".join(lines)


def refreshed(page: str) -> str:
    """Fills in what lies between `<!-- table NAME -->` and `<!-- end -->`."""

    def fill(found: re.Match[str]) -> str:
        special = {"search": _search, "instructions": _instructions}.get(found[1])
        text = special() if special else _results(found[1])
        return f"<!-- table {found[1]} -->\n{text}\n<!-- end -->"

    return re.sub(r"(?s)<!-- table ([\w-]+) -->.*?<!-- end -->", fill, page)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        write_text(path, refreshed(read_text(path)))
