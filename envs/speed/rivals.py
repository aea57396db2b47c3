"""Sets a program against the user's own code, timed or estimated, and says which to use."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ...grammar import Body
from ...runtime import Device
from ...runtime.toolchain import ToolError
from ..checking.verifier import Verifier
from .estimates import estimate
from .race import PLAIN, advice, peer_bodies
from .timing import cycles_of

_DOUBT = 0.04  # of an estimate, on each side
_ROUNDS_RUN = 0.5  # of a loop's most, that a warp is taken to run


class Habits(NamedTuple):
    """What the lifted program shows of how the original runs, which its machine code does not."""

    share: float = 1  # of the work that is left without the branches that few inputs take
    looping: float = 0  # the cycles of all its loops' rounds, if it has loops
    lookups: Sequence[int] = ()


class Outcome(NamedTuple):
    keep_yours: bool
    verdict: str
    cycles: dict[str, float]  # ours, and each peer's

    @classmethod
    def without_race(cls, reason: str) -> "Outcome":
        return cls(True, f"keep yours: {reason}", {})

    def with_guard(self) -> "Outcome":
        """Says that our figure includes the range guard."""
        figures, mark, basis = self.verdict.partition("; ")
        return self._replace(verdict=f"{figures} with its range guard{mark}{basis}")


def _outcome(race: dict[str, Any], cycles: dict[str, float], basis: str) -> Outcome:
    keep, ours = str(advice(race)).startswith("keep"), cycles["ours"]
    first, *others = race["peers"]
    faster = [x for x in others if race["peers"][x]["right"] and cycles[x] < 0.95 * cycles[first]]
    also = "".join(f" ({cycles[x]:.3g} with {x.removeprefix(PLAIN).strip()})" for x in faster)
    figures = f"yours {cycles[first]:.3g} cycles{also}, ours {ours:.3g}"
    return Outcome(keep, f"{'keep yours' if keep else 'take ours'}: {figures}; {basis}", cycles)


def measured(timing: dict[str, Any], device: Device) -> Outcome | None:
    """From what `race` gave."""
    if not timing.get("peers"):
        return None
    sides = {"ours": timing, **timing["peers"]}
    cycles = {name: cycles_of(side["seconds"], device) for name, side in sides.items()}
    return _outcome(timing, cycles, f"measured on {device.name}")


class Rivals:
    """The task's baseline under each of nvcc's modes, or its own PTX."""

    def __init__(self, verifier: Verifier, habits: Habits) -> None:
        self._verifier, self._arch, self._habits = verifier, verifier.device.arch, habits

    @cached_property
    def bodies(self) -> dict[str, Body]:
        return peer_bodies(self._verifier.task, self._arch)

    @cached_property
    def _peers(self) -> dict[str, dict[str, Any]]:
        peers, (share, looping, lookups) = {}, self._habits
        try:
            for name, body in self.bodies.items():
                cycles, branches, *_ = estimate(body, self._arch, lookups)
                cycles = max(cycles * share, _ROUNDS_RUN * looping) if branches else cycles
                right = (
                    not peers
                    or self._verifier.check(body, enforce_bans=False, prove=False, seed=0).right
                )
                peers[name] = {"seconds": cycles, "spread": _DOUBT, "right": right}
        except ToolError:
            return {}
        return peers

    def estimated(self, ours: float) -> Outcome | None:
        """None without a baseline, or without the CUDA toolkit."""
        if not self._peers:
            return None
        cycles = {"ours": ours} | {name: peer["seconds"] for name, peer in self._peers.items()}
        race = {"seconds": ours, "spread": _DOUBT, "peers": self._peers}
        return _outcome(race, cycles, "an estimate from the machine code, and not a timing")
