"""The cost model and the policy, as files of weights that NumPy runs."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ....files import FileError, Format
from ...target import Target
from .menus import ACTIONS, KERNEL_KINDS, KINDS, OPTION, SHARED, Menu
from .storing import whole

COSTS, POLICY = Format("ptxgym-cost-model", 1), Format("ptxgym-scheduling-policy", 1)
COSTS_FILE, POLICY_FILE = "costs.npz", "policy.npz"
SHIPPED = Path(__file__).parent
SCORERS = "mlp_extractor.scorers."  # as Stable-Baselines3 names the policy's weights
_LAYERS, _ALL = 3, slice(None)
_pools = functools.cache(ThreadpoolController)


class Ensemble:
    """Networks of one shape. Inputs are held to the range that they were trained on."""

    def __init__(self, arrays: Mapping[str, np.ndarray], prefix: str) -> None:
        def own(name: str) -> np.ndarray:
            if not np.isfinite(array := arrays[prefix + name].astype(np.float32)).all():
                raise ValueError(f"{prefix}{name} is not finite")
            return array

        self._low, self._high, mean, scale = map(own, ("low", "high", "mean", "scale"))
        weights, biases = ([own(f"{x}.{n}") for n in range(_LAYERS)] for x in ("weights", "biases"))
        weights[0] = weights[0] * scale[:, None]
        biases[0] = biases[0] - mean[None] @ weights[0]
        self._layers, self.inputs = [*zip(weights, biases, strict=True)], len(mean)
        self(self._low[None])  # Shapes that do not fit fail here.

    def __call__(self, inputs: np.ndarray, members: slice = _ALL) -> np.ndarray:
        """The result has a row for each member, and a column for each input."""
        x = np.minimum(np.maximum(inputs, self._low), self._high)
        *hidden, last = self._layers
        # On busy cores, threads wait for each other far longer than these small matmuls take.
        with _pools().limit(limits=1, user_api="blas"):
            for weights, biases in hidden:
                x = x @ weights[members]
                x += biases[members]
                x /= 2
                gate = np.tanh(x)  # SiLU, in a form that cannot overflow
                gate += 1
                x *= gate
            weights, biases = last
            return (x @ weights[members] + biases[members])[..., 0]


def opened(kind: Format, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if not path.is_file():
        step = "fit" if kind is COSTS else "train"
        raise FileError(f"there is no {path}: `ptxgym learn {step}` makes it")
    return kind.read_arrays(path)


class CostModel:
    """Each member corrects a menu's plain estimate by a factor."""

    def __init__(self, path: Path = SHIPPED / COSTS_FILE) -> None:
        self.fields, arrays = opened(COSTS, path)
        with whole(path):
            self.target = Target(*self.fields["target"])
            self._revision = int(self.fields.get("revision", 0))
            self.members = int(self.fields["members"])
            self._networks = {x: Ensemble(arrays, f"{x}.") for x in self.fields["kinds"]}

    def knows(self, menu: Menu) -> bool:
        """Whether it was fitted to kernels like any of the menu's."""
        return bool((menu.revisions <= self._revision).any())

    def seconds(self, menu: Menu, rows: Any, members: slice = _ALL) -> np.ndarray:
        """By member, and then by row. A kind that had no timings keeps its plain estimate."""
        plain = menu.seconds[rows] * (menu.kind in KERNEL_KINDS)
        if menu.kind not in self._networks or not self.knows(menu):
            return np.tile(plain, (self.members, 1))[members]
        network, is_known = self._networks[menu.kind], menu.revisions[rows] <= self._revision
        return plain * np.exp(network(menu.inputs(rows)[:, : network.inputs], members) * is_known)


class PolicyNetwork:
    """One network for each kind of choice. It scores each option by itself."""

    def __init__(self, path: Path = SHIPPED / POLICY_FILE) -> None:
        self.fields, arrays = opened(POLICY, path)
        with whole(path):
            self._scorers = {x: Ensemble(arrays, f"{SCORERS}{x}.") for x in KINDS}

    def log_probabilities(self, kind: str, observations: np.ndarray) -> np.ndarray:
        """By observation, and then by action."""
        shared, options = np.split(observations[:, len(KINDS) :], [SHARED], 1)
        options = options.reshape(-1, ACTIONS, OPTION)
        logits = np.full(options.shape[:2], -np.inf)
        allowed = options[..., 0].nonzero()
        logits[allowed] = self._scorers[kind](np.hstack([shared[allowed[0]], options[allowed]]))[0]
        logits -= logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))
