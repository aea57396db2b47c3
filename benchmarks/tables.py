"""The docs' generated tables. `python -m ptxgym.benchmarks.tables PAGES` brings them up to date."""

import re
import statistics
import sys
from functools import partial
from pathlib import Path

from ..files import markdown_table, read_text, write_text
from ..grammar import TABLE, Kind
from .harness.results import by_choice, recorded, report, table
from .search_tables import TABLES
from .suites import kernelbench, learning, operations, reward, sizes

_MEANS = {"speedup": "", "rule_speedup": " by the rule"}
_LAYOUTS = {  # where the manual does not show what the suite's command prints
    "conv": by_choice,
    "cpu-16": table,
    "gemm-tiles": by_choice,
    "kernelbench": kernelbench.summary,
    "learning": learning.summary,
    "models-inference": partial(report, "models"),
    "models-training": partial(report, "models"),
    "operations": operations.without_drawn_rows,
    "reward": reward.summary,
    "sizes": sizes.without_kernel_rows,
}


def _results(name: str) -> str:
    results, layout = recorded(name), _LAYOUTS.get(name, partial(report, name))
    about = results["device"]
    if name == "fusion":
        rows = [x for x in results["rows"] if "/" not in x["case"]]
        means = {x: statistics.geometric_mean(y[x] for y in rows) for x in _MEANS}
        about += f". The geometric mean of the first {len(rows)} cases is "
        about += ", and ".join(f"{mean:.2f}{_MEANS[x]}" for x, mean in means.items())
    return f"{about}:\n\n{layout(results)}"


def _instructions() -> str:
    rows = []
    for row in TABLE:
        result, *sources = (Kind(kind).name.lower() for kind in (row.result, *row.sources))
        ptx = (row.immediate_ptx or row.ptx).replace("$", "")
        cells = result, ", ".join(sources), f"{row.cost:g}", f"sm_{row.arch}"
        rows.append([f"`{row.name}`", *cells, f"`{ptx}`"])
    return markdown_table(["Opcode", "Result", "Sources", "Cost", "From", "PTX"], rows)


def refreshed(page: str) -> str:
    """Fills in what lies between `<!-- table NAME -->` and `<!-- end -->`."""

    def fill(found: re.Match[str]) -> str:
        special = (TABLES | {"instructions": _instructions}).get(found[1])
        text = special() if special else _results(found[1])
        return f"<!-- table {found[1]} -->\n{text}\n<!-- end -->"

    return re.sub(r"(?s)<!-- table ([\w-]+) -->.*?<!-- end -->", fill, page)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        write_text(path, refreshed(read_text(path)))
