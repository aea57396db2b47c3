"""What a run found."""

from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...envs import Evidence
from ...grammar.lowering import apply_kernel
from ..search import Search
from ..settings import Settings


@dataclass(frozen=True)
class Report:
    """The fields of `report.json`, which can also be read as `report["solved"]`."""

    task: str
    solved: bool
    instructions: int | None
    evidence: str | None  # "tested" or "exhaustive"
    evidence_details: Evidence | None
    sass: str | None
    ptx: str | None
    closeness: float
    closest: str | None  # the nearest miss, if there is no right program
    estimated_cost: float | None  # cycles a warp, from the instruction table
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

    @classmethod
    def of(cls, search: Search, folder: Path, timing: dict[str, Any] | None = None) -> "Report":
        best, progress, scorer = search.best, search.progress, search.scorer
        evidence = best.verdict.evidence if best else None
        return cls(
            task=scorer.task.name,
            solved=best is not None,
            instructions=len(best.program) if best else None,
            evidence=evidence.level if evidence else None,
            evidence_details=evidence,
            sass=str(best.program) if best else None,
            ptx=apply_kernel(search.judge.body(best.program)) if best else None,
            closeness=progress.best_closeness,
            closest=str(scorer.program(search.closest)) if search.closest and not best else None,
            estimated_cost=best.program.cost if best else None,
            timing=timing,
            episodes=progress.episodes,
            steps=progress.steps,
            seconds=progress.seconds,
            seconds_to_solve=progress.seconds_to_solve,
            interrupted=search.stopped,
            device=scorer.device.name,
            settings=search.settings,
            folder=folder,
            version=version("ptxgym"),
        )

    def __getitem__(self, name: str) -> Any:
        return self.as_json()[name]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"folder": str(self.folder)}

    def __str__(self) -> str:
        effort = f"{self.episodes:,} episodes in {self.seconds:.1f} s of {self.settings.agent}"
        effort += ", interrupted" * self.interrupted
        if self.solved:
            lines = [
                f"{self.task}: solved after {self.seconds_to_solve:.1f} s ({effort})\n",
                f"{self.sass}\nevidence: {self.evidence_details}",
                *self._speed(),
            ]
        else:
            lines = [f"{self.task}: not solved ({effort})", "evidence: none"]
            if self.closest:
                lines.append(
                    f"the nearest miss, which is wrong, has closeness {self.closeness:.3f}:"
                )
                lines.append(f"\n{self.closest}")
        return "\n".join([*lines, f"saved in {self.folder}"])

    def _speed(self) -> list[str]:
        timing = self.timing or {}
        if "seconds" in timing:
            lines = [f"speed: {1e-9 / timing['seconds']:,.0f} billion a second on {self.device}"]
        else:
            lines = [f"cost: {self.estimated_cost:g} cycles a warp (an estimate from the table)"]
        for name, peer in timing.get("peers", {}).items():
            doubt = ", whose result is outside the tolerance" * (not peer["right"])
            lines.append(f"  {peer['speedup']:.2f} times as fast as {name}{doubt}")
        return lines + [timing["note"]] if "note" in timing else lines
