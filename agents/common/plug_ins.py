"""Loads a user's own agent or reward, given as `module:name`."""

import importlib
import math
import numbers
import os
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from ...envs import Outcome
from ...envs.tasks.loading import run_file
from .search import Agent, Search


def name_of(plug_in: Any) -> str:
    named = plug_in if hasattr(plug_in, "__qualname__") else type(plug_in)
    return f"{named.__module__}:{named.__qualname__}"


def _failure(what: str, error: BaseException) -> ValueError:
    ours = *(str(Path(__file__).parents[2] / folder) for folder in ("agents", "envs")), "<"
    frames = [
        x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)
    ]
    frames = [x for x in frames if x.filename != importlib.__file__]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return ValueError(f"{what} raised {type(error).__name__}: {error}{place}")


def find(name: str) -> Any:
    """The module is a `.py` file, or one that Python can import, also from the current folder."""
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py"):
        module = run_file(Path(source))
    else:
        sys.path.append(os.getcwd())
        try:
            importlib.invalidate_caches()
            module = importlib.import_module(source)
        except (Exception, SystemExit) as error:
            raise _failure(f"importing {source}", error) from error
        finally:
            sys.path.remove(os.getcwd())
    return reduce(lambda owner, part: getattr(owner, part, None), attribute.split("."), module)


def load(name: str) -> Callable[..., Any]:
    if not callable(found := find(name)):
        source, _, attribute = name.rpartition(":")
        raise ValueError(f"{source} has no function or class named {attribute}")
    return found


def checked_reward(name: str, reward: Callable[[Outcome], Any]) -> Callable[[Outcome], float]:
    def call(outcome: Outcome) -> float:
        try:
            value = reward(outcome)
        except Exception as error:
            raise _failure(f"the reward {name}", error) from error
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise ValueError(f"the reward {name} returned {value!r}, not a finite number")
        return float(value)

    return call


class PlugInAgent(Agent):
    """Calls a function with the search, or makes a class of it and calls its `run()`."""

    def __init__(self, search: Search, agent: Callable[[Search], Any]) -> None:
        self._search, self._agent = search, agent

    def run(self) -> None:
        try:
            made = self._agent(self._search)
            if isinstance(self._agent, type):
                made.run()
        except Exception as error:
            raise _failure(f"the agent {self._search.settings.agent}", error) from error
