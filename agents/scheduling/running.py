"""What the training of both policies shares: its checks, its progress line and its rescue."""

import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback

from ...compiler.scheduling.learned.networks import COSTS_FILE, SHIPPED
from ...envs.compiling.timings import TIMINGS_FILE
from ...files import FileError, check_writable, path_for_unfinished, write_bytes

_ROLLOUT = 64


def prepare(path: Path, steps: int, seed: int, tasks: int | None) -> None:
    """For a run that will save a policy there. A new folder gets the package's cost model."""
    if steps < 1 or tasks is not None and tasks < 1 or not 0 <= seed < 1 << 32:
        raise ValueError("steps and tasks must be 1 or more, and the seed from 0 to below 2^32")
    check_writable(path)
    if not (costs := path.with_name(COSTS_FILE)).exists():
        if path.with_name(TIMINGS_FILE).exists():
            raise FileError(f"there is no {costs}: `ptxgym learn fit` makes it")
        print(f"ptxgym: {path.parent} gets the package's cost model", file=sys.stderr)
        write_bytes(costs, (SHIPPED / COSTS_FILE).read_bytes())


def ppo(policy: Any, env: Any, seed: int | None, **settings: Any) -> MaskablePPO:
    """Without a seed it is for a stored policy, and may have a single environment."""
    shared: dict[str, Any] = {"n_steps": _ROLLOUT, "n_epochs": 3, "seed": seed, "device": "cpu"}
    shared["batch_size"] = _ROLLOUT if seed is None else 512
    return MaskablePPO(policy, env, lambda left: 2e-3 * left, **shared | settings)


class Progress(BaseCallback):
    """It calls `check` about `checks` times, at even intervals."""

    def __init__(
        self, steps: int, check: Callable[[], None] = lambda: None, checks: int = 1
    ) -> None:
        super().__init__()
        self._steps, self._speedups, self.curve = steps, list[float](), list[tuple[int, float]]()
        self._check, self._interval, self._checked = check, steps / checks, 0

    def _on_step(self) -> bool:
        ended = (info for info in self.locals["infos"] if info.get("seconds"))
        self._speedups += [info["rule_seconds"] / info["seconds"] for info in ended]
        return True

    def _on_rollout_end(self) -> None:
        if self._speedups or not self.curve:
            speedup, self._speedups = statistics.geometric_mean(self._speedups or [1]), []
            self.curve.append((self.num_timesteps, round(speedup, 4)))
        speed = f"{self.curve[-1][1]:.3f} of the rule's speed"
        line = f"{self.num_timesteps:,} of {self._steps:,} steps, {speed}"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if self.num_timesteps >= self._checked + self._interval:
            self._checked = self.num_timesteps
            self._check()


@contextlib.contextmanager
def saved_if_stopped(
    model: MaskablePPO, progress: Progress, save: Callable[[Path], object], path: Path
) -> Iterator[None]:
    """An unfinished policy never takes a finished one's place."""
    try:
        yield
    except BaseException as error:
        if progress.curve:
            save(partial := path_for_unfinished(path))
            error.add_note(f"the policy after {model.num_timesteps:,} steps is in {partial}")
        raise
    finally:
        print(file=sys.stderr)
