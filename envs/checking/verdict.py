"""What checking a program found."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from ...files import duration

PROVISIONAL = "; provisional until a GPU has checked its .approx instructions"
_REWARDS = {"unusable": 0.0, "wrong": 0.1, "right": 1.0}


@dataclass(frozen=True)
class Outside:
    """What a program makes of an input for which the task promises nothing."""

    inputs: str
    got: str
    reference: str
    agrees: bool

    def __str__(self) -> str:
        if self.agrees:
            return f"{self.inputs} gives {self.got}, as the reference does"
        return f"{self.inputs} gives {self.got}, where the reference gives {self.reference}"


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
    races: str = ""  # how far the search for races got, if it could have one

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
class Speed:
    """How long a right answer takes at the problem's own sizes, beside what it is compared with."""

    seconds: float
    peers: dict[str, float]  # their seconds
    device: str
    is_estimate: bool
    note: str = ""

    @property
    def speedup(self) -> float:
        """Over the fastest peer."""
        return min(self.peers.values()) / self.seconds

    def __str__(self) -> str:
        peers = " and ".join(f"{duration(x)} for {name}" for name, x in self.peers.items())
        source = "an estimate of" if self.is_estimate else "measured,"
        text = f"{source} {duration(self.seconds)} on {self.device}, against {peers}"
        return f"{text}; {self.note}" if self.note else text


@dataclass(frozen=True)
class Verdict:
    """Right with evidence, wrong with a reason, or unusable."""

    status: Literal["right", "wrong", "unusable"]
    reason: str = ""
    evidence: Evidence | None = None
    counterexample: Counterexample | None = None
    speed: Speed | None = None

    @property
    def reward(self) -> float:
        """0 if unusable, 0.1 if wrong, and 1 plus the fourth root of the speed-up if right.

        The root keeps a slope among answers that are a thousand times too slow.
        """
        return _REWARDS[self.status] + (self.speed.speedup**0.25 if self.speed else 0)

    @property
    def right(self) -> bool:
        return self.status == "right"

    def __str__(self) -> str:
        example = f"\ncounterexample: {self.counterexample}" if self.counterexample else ""
        speed = f"\nspeed: {self.speed}" if self.speed else ""
        if self.reason:
            return f"{self.status}: {self.reason}{example}"
        return f"right\nevidence: {self.evidence}{speed}"

    def as_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "right": self.right,
            "reason": self.reason,
            "evidence": self.evidence and self.evidence.level,
            "evidence_details": self.evidence and asdict(self.evidence),
            "counterexample": self.counterexample and asdict(self.counterexample),
            "reward": self.reward,
            "speed": self.speed and asdict(self.speed) | {"speedup": self.speed.speedup},
        }
