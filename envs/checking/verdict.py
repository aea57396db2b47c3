"""What checking a program found."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

PROVISIONAL = "; provisional until a GPU has checked its .approx instructions"


@dataclass(frozen=True)
class Outside:
    """What a program makes of an input for which the task promises nothing."""

    inputs: str
    got: str
    reference: str
    agrees: bool

    def __str__(self) -> str:
        remark = (
            "as the reference does"
            if self.agrees
            else f"where the reference gives {self.reference}"
        )
        return f"{self.inputs} gives {self.got}, {remark}"


@dataclass(frozen=True)
class Evidence:
    """How a right program was checked, and the largest error that was seen."""

    level: Literal["tested", "exhaustive", "proved"]
    inputs: int
    device: str
    provisional: bool  # It uses `.approx` instructions, and no GPU has checked it.
    max_error: float  # the largest absolute difference from the reference
    relative_error: float  # that, over the reference's largest magnitude
    worst_input: tuple[str, ...] = ()  # where the largest difference is
    outside: tuple[Outside, ...] = ()
    not_proved: str = ""  # why there is no proof, if one was tried
    races: str = ""  # how far the search for races got, if it has shared memory or a barrier

    def __str__(self) -> str:
        scope = "all" if self.level == "exhaustive" else "edge cases and fresh inputs,"
        text = f"{self.level}: {scope} {self.inputs:,} inputs, on {self.device}"
        if self.level == "proved":
            text = f"proved: by z3 for all inputs in range; {self.inputs:,} run on {self.device}"
        text += f"; largest error {self.max_error:.2g}" * bool(self.max_error)
        text += f", at {', '.join(self.worst_input)}" * bool(self.worst_input)
        text += PROVISIONAL * self.provisional
        text += f"; not proved, because {self.not_proved}" * bool(self.not_proved)
        if self.races:
            text += f"; {self.races}"
        beyond = ["outside the range, where nothing is promised:"] * bool(self.outside)
        return "\n".join([text, *beyond, *(f"  {case}" for case in self.outside)])


@dataclass(frozen=True)
class Counterexample:
    words: tuple[int, ...]
    inputs: tuple[str, ...]
    output: int
    expected: str
    got: str

    def __str__(self) -> str:
        inputs = ", ".join(self.inputs)
        return f"for {inputs}, output {self.output} should be {self.expected} and is {self.got}"


@dataclass(frozen=True)
class Verdict:
    """Right with evidence, wrong with a reason, or unusable."""

    status: Literal["right", "wrong", "unusable"]
    reason: str = ""
    evidence: Evidence | None = None
    counterexample: Counterexample | None = None

    @property
    def right(self) -> bool:
        return self.status == "right"

    def __str__(self) -> str:
        example = f"\ncounterexample: {self.counterexample}" if self.counterexample else ""
        return (
            f"{self.status}: {self.reason}{example}"
            if self.reason
            else f"right\nevidence: {self.evidence}"
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "right": self.right,
            "reason": self.reason,
            "evidence": self.evidence and self.evidence.level,
            "evidence_details": self.evidence and asdict(self.evidence),
            "counterexample": self.counterexample and asdict(self.counterexample),
        }
