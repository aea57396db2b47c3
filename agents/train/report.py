"""What a run found."""

import platform
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...envs import Evidence, Task
from ...envs.speed.rivals import Outcome
from ...grammar.lowering import apply_kernel
from ...runtime import Device
from ..common.folder import REPORT, task_hash
from ..common.report import BaseReport
from ..common.search import Search
from ..common.settings import Settings

_OF_PROGRESS = ("episodes", "steps", "seconds", "seconds_to_solve", "evaluations")


@dataclass(frozen=True)
class Report(BaseReport):
    """What a search found: the fields of `report.json`, also readable as `report["solved"]`."""

    FORMAT = REPORT

    task: str
    solved: bool
    instructions: int | None
    evidence: str | None  # "tested", "exhaustive" or "proved"
    evidence_details: Evidence | None
    sass: str | None
    ptx: str | None
    closeness: float
    closest: str | None  # the nearest miss, if there is no right program
    estimated_cost: float | None  # the sum of its instructions' costs in the table
    timing: dict[str, Any] | None  # on a GPU: ours, and under "peers" nvcc's
    episodes: int
    steps: int  # tokens for PPO, and instructions for random search
    seconds: float
    seconds_to_solve: float | None
    interrupted: bool
    device: str
    settings: Settings
    folder: Path
    version: str
    evaluations: int = 0  # candidates scored, the finisher's and the fitter's included
    authors: Sequence[str] = ()  # the part of the search that wrote each instruction
    estimated_cycles: float | None = None  # for a warp, with the card's units working side by side
    found: Sequence[dict[str, Any]] = ()  # every verified program, and the best near misses
    hardware: dict[str, Any] = field(default_factory=dict)
    hashes: dict[str, str | None] = field(default_factory=dict)  # of the grammar, task and policy
    notes: Sequence[str] = ()
    verdict: str | None = None  # "take ours: ..." or "keep yours: ...", if there is code to beat
    keep_yours: bool = False  # If so, `best.cuh` calls the user's function.
    cycles: dict[str, float] = field(default_factory=dict)  # of ours and of each peer
    lifted: str | None = None  # the user's function in our language
    guarded: bool = False  # whether the exports test that their inputs are in range
    outside_range: str | None = None  # what they do outside it, if the task has one

    @classmethod
    def unsearched(
        cls, task: Task, reason: str, settings: Settings, device: Device, folder: Path
    ) -> "Report":
        nothing: dict[str, Any] = dict.fromkeys(
            x.name for x in fields(cls) if x.default_factory is MISSING and "None" in str(x.type)
        )
        nothing |= Outcome.without_race(reason)._asdict() | _circumstances(settings, device, folder)
        nothing |= {"episodes": 0, "steps": 0, "seconds": 0, "interrupted": False}
        notes = list(task.origin.notes if task.origin else ())
        return cls(task=task.name, solved=True, closeness=1, notes=notes, **nothing)

    @classmethod
    def of(
        cls, search: Search, folder: Path, timing: dict[str, Any] | None, outcome: Outcome | None
    ) -> "Report":
        best, progress, scorer = search.best, search.progress, search.scorer
        evidence = best.verdict.evidence if best else None
        miss = None if best or outcome else search.closest
        return cls(
            task=scorer.task.name,
            solved=best is not None or scorer.task.origin is not None,
            instructions=len(best.program) if best else None,
            evidence=evidence.level if evidence else None,
            evidence_details=evidence,
            sass=str(best.program) if best else None,
            ptx=apply_kernel(search.checker.body(best.program)) if best else None,
            closeness=progress.best_closeness,
            closest=str(scorer.program(miss)) if miss else None,
            estimated_cost=best.program.cost if best else None,
            timing=timing,
            interrupted=search.stopped,
            authors=list(search.authors),
            estimated_cycles=search.estimate,
            found=list(progress.found),
            hashes={
                "grammar": scorer.language.digest,
                "task": task_hash(scorer.task),
                "policy": search.policy_hash,
            },
            notes=list(search.notes),
            lifted=str(search.lifted) if search.lifted else None,
            **{name: getattr(progress, name) for name in _OF_PROGRESS},
            **_circumstances(search.settings, scorer.device, folder),
            **(outcome._asdict() if outcome else {}),
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"folder": str(self.folder)}

    @property
    def outcome(self) -> str:
        effort = f"{self.episodes:,} episodes and {self.evaluations:,} evaluations"
        effort += f" in {self.seconds:.1f} s of {self.settings.agent}"
        effort += ", interrupted" * self.interrupted
        found = f"solved after {self.seconds_to_solve:.1f} s" if self.sass else "not solved"
        found = "your own function stands" if self.solved and not self.sass else found
        return f"{found} ({effort})"

    @property
    def evidence_in_range(self) -> str:
        return str(self.evidence_details and replace(self.evidence_details, outside=()))

    @property
    def evidence_text(self) -> str:
        """What the bare program makes of inputs outside the range matters only without a guard."""
        evidence = self.evidence_in_range if self.settings.guard else str(self.evidence_details)
        return f"{evidence}\nexports: {self.outside_range}" if self.outside_range else evidence

    @property
    def credited(self) -> str:
        return credited(self.sass or "", self.authors)

    @property
    def speed(self) -> list[str]:
        timing = self.timing or {}
        if "seconds" in timing:
            lines = [
                f"speed on {self.device}, with the spread of each time:",
                f"  ours: {_times(timing)}",
            ]
        elif self.verdict or not self.sass:
            lines = []
        else:
            cycles = self.estimated_cycles or self.estimated_cost
            lines = [f"cost: {cycles:.3g} cycles a warp (an estimate from the table, not a timing)"]
        for name, peer in timing.get("peers", {}).items():
            doubt = ", whose result is outside the tolerance" * (not peer["right"])
            lines.append(f"  {name}: {_times(peer)}")
            lines.append(f"  {peer['speedup']:.2f} times as fast as {name}{doubt}")
        return lines + [timing[name] for name in ("note", "advice") if timing.get(name)]

    def __str__(self) -> str:
        lines = [f"{self.task}: {self.outcome}"]
        if self.sass:
            lines += ["", f"{self.credited}\nevidence: {self.evidence_text}", *self.speed]
        elif not self.solved:
            lines.append("evidence: none")
            if self.closest:
                lines.append(
                    f"the nearest miss, which is wrong, has closeness {self.closeness:.3f}:"
                )
                lines.append(f"\n{self.closest}")
        return self._text(lines, self.verdict)


def credited(sass: str, authors: Sequence[str]) -> str:
    """A program, with the part of the search that wrote each instruction."""
    lines = sass.splitlines()
    width = max(map(len, lines), default=0)
    credits = [f"{x:{width}}  // {y}" for x, y in zip(lines, authors, strict=False)]
    return "".join(f"{line}\n" for line in credits + lines[len(credits) :])


def _times(timing: dict[str, Any]) -> str:
    latency, memory = timing["latency"], timing["memory_bound"]
    return (
        f"throughput {1e-9 / timing['seconds']:,.0f} billion a second ({timing['spread']:.1%}), "
        f"latency {1e9 * latency['seconds']:.1f} ns ({latency['spread']:.1%}), "
        f"bound by memory {1e-9 / memory['seconds']:,.0f} billion a second ({memory['spread']:.1%})"
    )


def _circumstances(settings: Settings, device: Device, folder: Path) -> dict[str, Any]:
    cores = "multiprocessors" if device.is_gpu else "threads"
    host = {"host": platform.platform(), "python": platform.python_version()}
    hardware = {"device": device.name, "arch": device.arch, cores: device.multiprocessors, **host}
    where = {"device": device.name, "hardware": hardware, "folder": folder}
    return where | {"settings": settings, "version": version("ptxgym")}
