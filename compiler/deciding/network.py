"""The policy for whole models, as a file of weights that NumPy runs."""

import os
from pathlib import Path

import numpy as np

from ...files import Format
from ..scheduling.learned.networks import SCORERS, Ensemble, opened
from ..scheduling.learned.storing import whole
from .decisions import ACTIONS, KINDS

MODEL_POLICY, MODEL_POLICY_FILE = Format("ptxgym-model-policy", 1), "model-policy.npz"
SHIPPED_MODEL_POLICY = Path(__file__).with_name(MODEL_POLICY_FILE)


def model_policy_in(folder: str | os.PathLike[str]) -> Path:
    """The package's, unless the folder has one."""
    own = Path(folder, MODEL_POLICY_FILE)
    return own if own.exists() else SHIPPED_MODEL_POLICY


class ModelNetwork:
    """For each kind of decision and each action, a network gives the log-odds against the rule."""

    def __init__(self, path: Path = SHIPPED_MODEL_POLICY) -> None:
        self.fields, arrays = opened(MODEL_POLICY, path)
        with whole(path):
            self._scorers = [Ensemble(arrays, f"{SCORERS}{kind}.") for kind in KINDS]

    def log_odds(self, observation: np.ndarray) -> np.ndarray:
        """By action. Those that the mask forbids have -inf."""
        kind, mask = np.split(observation[: len(KINDS) + ACTIONS], [len(KINDS)])
        others = self._scorers[kind.argmax()](observation[None])[:, 0]
        return np.where(mask > 0, [0, *others], -np.inf)
