"""What a kernel task's run found."""

from dataclasses import dataclass, field
from typing import Any

from ...envs.checking.verdict import PROVISIONAL
from ...files import Format
from ..common.catalogue import KERNEL_AGENTS
from ..common.report import BaseReport

KERNEL_REPORT = Format("ptxgym-kernel-report", 1)


@dataclass
class KernelReport(BaseReport):
    """What a kernel task's run found: the fields of `report.json`."""

    FORMAT = KERNEL_REPORT

    task: str
    sizes: dict[str, int]
    agent: str
    seed: int
    device: str
    folder: str
    solved: bool = False
    interrupted: bool = False
    instructions: int | None = None
    evidence: str | None = None
    evidence_details: dict[str, Any] | None = None
    episodes: int = 0
    seconds: float = 0  # of writing
    sass: str | None = None
    ptx: str | None = field(default=None, repr=False)
    tuning: dict[str, Any] | None = None
    obstacle: str | None = None  # why the writer did not try
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return KERNEL_REPORT.stamp({name: x for name, x in vars(self).items() if name != "ptx"})

    def __str__(self) -> str:
        writer, _ = KERNEL_AGENTS[self.agent]
        effort = f"{self.episodes:,} episodes and {self.seconds:.1f} s of {writer}"
        if not self.evidence_details:
            cause = f", since {self.obstacle}" if self.obstacle else f" in {effort}"
            return self._text([f"{self.task}: not solved{cause}"])
        lines = [f"{self.task}: solved after {effort}", "", str(self.sass)]
        count = self.evidence_details["inputs"]
        caveat = PROVISIONAL * self.evidence_details["provisional"]
        if races := self.evidence_details.get("races"):
            caveat += f"; {races}"
        lines.append(f"evidence: tested on {count:,} fresh results, on {self.device}{caveat}")
        if found := self.tuning:
            remark = "" if found["on_gpu"] else ", which is not a GPU's time"
            steps, gain = ", ".join(found["rewrites"]), found["first_seconds"] / found["seconds"]
            lines += [
                f"tuning: {steps or 'nothing helped'} ({found['kernels']} kernels timed)",
                f"{found['seconds'] * 1e6:,.1f} µs, {gain:.2f} times as fast as before, "
                f"on {found['device']}{remark}",
            ]
        return self._text(lines)
