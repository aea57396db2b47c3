"""The backend's options, modes and warnings."""

import contextlib
import dataclasses
import functools
import inspect
import math
import pkgutil
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ...compiler.deciding.agents import ModelAgent, Policy
from ...compiler.deciding.decisions import OBSERVATION
from ...compiler.scheduling.learned.policy import Plugged, Proposer, Search, likeliest_action
from ...compiler.scheduling.rule import Chance, Rule

_AGENTS = {"ppo": Policy, "search": Search, "rule": Rule, "random": Chance}
NAMED_AGENTS = ("ppo", "search", "rule")  # They are deterministic, so their plans are cached.
MOST_MEASUREMENTS = 256
MODES = {"default": {}, "reduce-overhead": {}, "max-autotune": {"measurements": 8}}
MODES["max-autotune-no-cudagraphs"] = MODES["max-autotune"] | {"graphs": False}
# An option of Inductor's whose name contains one of these keys corresponds to this one of ours.
_INDUCTORS = {"cudagraph": "graphs", "tun": "measurements"}
_HOW = (
    "use ppo, search, rule, random, or module:name of a MaskablePPO model, a function of an "
    "observation and a mask, or a subclass of ptxgym.compiler.Rule"
)


def _named_agent(agent: Any) -> Any:
    """What a name stands for. A class gives an instance."""
    if isinstance(agent, str):
        try:
            agent = _AGENTS.get(agent) or pkgutil.resolve_name(agent)
        except (ImportError, AttributeError, ValueError) as error:
            cause = f": {error}" if ":" in agent else ""
            raise ValueError(f"unknown agent {agent!r}{cause}: {_HOW}") from None
    return agent() if isinstance(agent, type) else agent


def _of_model(model: Any) -> Rule:
    """Its observations say which of the two environments it was trained in."""
    shape = getattr(getattr(model, "observation_space", None), "shape", None)
    wrap = ModelAgent if shape == (OBSERVATION,) else Plugged
    return wrap(likeliest_action(model))


class FallbackWarning(UserWarning):
    """An operation runs in PyTorch, and not in our PTX."""


class RecompileWarning(UserWarning):
    """A graph keeps being compiled again, because one of its operations needs static sizes."""


class UnverifiedWarning(UserWarning):
    """The option `verify` found no error in a graph, but could not confirm its results."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of the `torch.compile` backend."""

    strict: bool = False
    """If true, falling back to PyTorch for an operation is an error."""
    agent: Any = "ppo"
    """The agent that chooses fusions and schedules: ppo, search, rule, random or module:name."""
    atol: float = 0.0
    """The absolute error that is allowed to faster approximations of activation functions."""
    verify: bool = False
    """If true, the first call at each size is compared with eager PyTorch."""
    graphs: bool = True
    """If true, launches are replayed as a CUDA graph, and their arrays share one arena."""
    measurements: int = 0
    """The number of fusion plans to time, and of schedules for each kernel."""
    precision = None  # `convert` sets this to override PyTorch's flags for float32 matmuls.

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given or () if name not in known]:
            ours = [x for part, x in _INDUCTORS.items() if part in str(unknown[0])] or known
            raise ValueError(f"unknown option {unknown[0]!r}: with ptxgym, use {', '.join(ours)}")
        return cls(**given or {})

    def __post_init__(self) -> None:
        if not all(isinstance(x, bool) for x in (self.strict, self.verify, self.graphs)):
            raise ValueError("the options strict, verify and graphs are True or False")
        if not isinstance(self.atol, int | float) or not 0 <= self.atol < math.inf:
            raise ValueError(f"the option atol must be a number, 0 or more, not {self.atol!r}")
        if type(count := self.measurements) is not int or not 0 <= count <= MOST_MEASUREMENTS:
            raise ValueError(
                f"the option measurements is from 0 to {MOST_MEASUREMENTS}, not {count!r}"
            )
        if not isinstance(self.new_agent(), Proposer) and count:
            raise ValueError(
                f"the agent {self.agent!r} makes no proposals to measure: use search, ppo or a "
                "subclass of ptxgym.compiler.Proposer"
            )

    def new_agent(self) -> Rule:
        """Makes the agent. A policy function, or a model with `predict`, is wrapped as a `Rule`."""
        agent = _named_agent(self.agent)
        if isinstance(agent, Rule):
            return agent
        if hasattr(agent, "predict"):
            return _of_model(agent)
        with contextlib.suppress(TypeError, ValueError):
            inspect.signature(agent).bind("observation", "mask")
            return Plugged(agent)
        raise ValueError(f"unknown agent {self.agent!r}: {_HOW}")

    @functools.cached_property
    def _warned(self) -> set[str]:
        return set()

    def report(self, fallbacks: Iterable[tuple[str, str]]) -> None:
        """Warns once of each (operation, reason) that falls back, or raises if `strict`."""
        for name, reason in dict(fallbacks).items():
            if self.strict:
                raise NotImplementedError(f"{name} cannot run in PTX, because {reason}")
            if name not in self._warned:
                self._warned.add(name)
                message = f"ptxgym leaves {name} to PyTorch, because {reason}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
