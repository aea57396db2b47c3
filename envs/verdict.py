"""What checking a program found."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Evidence:
    level: Literal["tested", "exhaustive"]
    inputs: int
    device: str
    provisional: bool  # It uses `.approx` instructions, and no GPU has checked it.
    max_error: float  # the largest absolute difference from the reference
    relative_error: float  # that, over the reference's largest magnitude

    def __str__(self) -> str:
        scope = "all" if self.level == "exhaustive" else "edge cases and fresh inputs,"
        text = f"{self.level}: {scope} {self.inputs:,} inputs, on {self.device}"
        text += f"; largest error {self.max_error:.2g}" * bool(self.max_error)
        return (
            text
            + "; provisional until a GPU has checked its .approx instructions" * self.provisional
        )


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
