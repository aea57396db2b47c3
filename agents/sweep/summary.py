"""A sweep's results as a table, CSV files and a plot."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from ...files import Format, markdown_table, new_figure, write_csv, write_figure
from .curves import CONFIDENCE, Curve, solved_over_time
from .records import Record, Result

SUMMARY = Format("ptxgym-sweep", 1)
_COLUMNS = ("task", "agent", "seed", *(x.name for x in fields(Result)), "starts", "folder")

Row = dict[str, Any]


def rows_of(records: Iterable[tuple[Path, Record]]) -> list[Row]:
    return [
        {"task": x.task, "agent": x.agent, "seed": x.seed, **asdict(x.result), "starts": x.starts}
        | {"folder": "/".join(folder.parts[-3:])}
        for folder, x in records
        if x.result
    ]


@dataclass
class Summary:
    """A sweep's results: all finished runs in its folder, whichever call made them."""

    out: Path
    settings: dict[str, Any]
    runs: list[Row]
    failed: list[Row] = field(default_factory=list)  # each with its `run` and its `error`
    unfinished: int = 0  # of the runs that this call asked for
    interrupted: bool = False

    @cached_property
    def _series(self) -> dict[str, list[Row]]:
        """Runs that had other instructions to choose from, or another release, stand apart."""
        forms = {"arch": " for sm_{}", "version": " in {}"}
        mixed = [name for name in forms if len({run[name] for run in self.runs}) > 1]
        names, series = {}, defaultdict(list)
        for run in self.runs:
            name = names.setdefault(run["folder"].split("/")[1], run["agent"])
            series[name + "".join(forms[x].format(run[x]) for x in mixed)].append(run)
        return dict(sorted(series.items()))

    @cached_property
    def curves(self) -> dict[str, Curve]:
        ends = (max(run["seconds"], run["seconds_to_solve"] or 0) for run in self.runs)
        end, curves = max(ends, default=0), {}
        for name, runs in self._series.items():
            tasks = defaultdict(list)
            for run in runs:
                tasks[run["task"]].append(run["seconds_to_solve"] if run["solved"] else math.inf)
            curves[name] = solved_over_time(list(tasks.values()), end)
        return curves

    @cached_property
    def agents(self) -> list[Row]:
        rows = []
        for name, runs in self._series.items():
            _, *ends = (None if x is None else round(float(x[-1]), 6) for x in self.curves[name])
            times = [run["seconds_to_solve"] for run in runs if run["solved"]]
            row = {"agent": name, "runs": len(runs)}
            row |= {f"{x}s": len({run[x] for run in runs}) for x in ("task", "seed")}
            row |= dict(zip(("solved", "low", "high"), ends, strict=True))
            rows.append(row | {"median_seconds": statistics.median(times) if times else None})
        return rows

    def as_json(self) -> dict[str, Any]:
        return SUMMARY.stamp(asdict(self) | {"out": str(self.out), "agents": self.agents})

    def save(self) -> None:
        write_csv(
            self.out / "runs.csv", _COLUMNS, ([run[x] for x in _COLUMNS] for run in self.runs)
        )
        points = (
            [name, *(None if x is None else round(float(x[index]), 6) for x in curve)]
            for name, curve in self.curves.items()
            for index in range(len(curve.seconds))
        )
        write_csv(self.out / "solved.csv", ["agent", *Curve._fields], points)
        write_figure(self.out / "solved.png", self.figure())

    def figure(self) -> Any:
        from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

        figure, axes = new_figure(6.4, 4)
        lines = []
        for seconds, solved, low, high in self.curves.values():
            lines += axes.step(seconds, solved, where="post")
            if low is not None and high is not None:
                shade = {"color": lines[-1].get_color(), "alpha": 0.2, "linewidth": 0}
                axes.fill_between(seconds, low, high, step="post", **shade)
        tasks = len({run["task"] for run in self.runs})
        times = [x for curve in self.curves.values() for x in curve.seconds[1:]] or [1]
        axes.set(xscale="log", xlim=(min(times) / 2, 1.1 * max(times)), ylim=(0, 1.05 * tasks))
        axes.set(xlabel="seconds of search", ylabel=f"tasks solved, of {tasks}")
        axes.set_title(f"The mean over seeds, with {CONFIDENCE:.0%} bootstrap intervals")
        marks = (1, 2, 5) if max(times) < 1000 * min(times) else (1,)
        axes.xaxis.set(major_locator=LogLocator(subs=marks), major_formatter="{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        for text in axes.legend(lines, [f" {name}" for name in self.curves]).get_texts():
            text.set_parse_math(False)
        return figure

    def _table(self) -> str:
        head = ["Agent", "Tasks", "Seeds", "Runs", "Solved", f"{CONFIDENCE:.0%} interval"]
        rows = []
        for x in self.agents:
            interval = "one seed" if x["low"] is None else f"{x['low']:.1f} to {x['high']:.1f}"
            median = "" if x["median_seconds"] is None else f"{x['median_seconds']:.1f} s"
            counts = (x[name] for name in ("agent", "tasks", "seeds", "runs"))
            rows.append([*counts, f"{x['solved']:.1f}", interval, median])
        return markdown_table([*head, "Median time to solve"], rows, aligned=True)

    def __str__(self) -> str:
        lines = []
        if self.runs:
            units = {"seconds": "{:g} s", "evaluations": "{:,} evaluations"}
            budgets = [y.format(self.settings[x]) for x, y in units.items() if self.settings[x]]
            devices = sorted({run["device"] for run in self.runs})
            lines += [f"{' or '.join(budgets)} a run, on {' and '.join(devices)}"]
            lines += ["", self._table(), ""]
            if len(devices) > 1:
                lines.append("note: the times come from different hardware; see runs.csv")
        lines += [f"failed: {x['run']}: {x['error']}" for x in self.failed[:10]]
        if self.unfinished:
            count = f"{self.unfinished:,} of the runs did not finish"
            lines.append(f"{count}; the same command goes on with them")
        files = ": runs.csv, solved.csv and solved.png" * bool(self.runs)
        return "\n".join([*lines, f"saved in {self.out}{files}"])
