"""The models, and their settings."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..runtime.checks import check_choice, check_count, check_number, finite_array

MODELS = ("sa", "usa", "causal", "gaussian")
MATRICES = ("Q", "K", "V")
MAX_HEADS = 128


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A particle model with its parameters."""

    model: str = "sa"
    beta: Any = 1.0
    """the inverse temperature: one number, or one for each system"""
    Q: Any = None
    """[rank, d] or [heads, rank, d], as is K; a missing matrix is the identity"""
    K: Any = None
    V: Any = None
    """[d, d] or [heads, d, d]; the heads' pulls are added"""
    noise: float = 0.0
    """the spread of a Brownian motion after one unit of time"""
    width: float = 4.0
    """`gaussian` weighs a pair by exp(-distance² / width)"""

    def __post_init__(self) -> None:
        check_choice("model", self.model, MODELS)
        checked: dict[str, Any] = {
            "beta": finite_array("beta", self.beta).astype(float),
            "noise": check_number("noise", self.noise, may_be_zero=True),
            "width": check_number("width", self.width),
        }
        for name, matrix in self.matrices.items():
            checked[name] = matrix = finite_array(name, matrix).astype(float)
            if self.is_flat:
                raise ValueError(f"the gaussian model takes no {name} matrix")
            if matrix.ndim not in (2, 3) or not matrix.size:
                raise ValueError(
                    f"{name} must be a matrix or one for each head, not {matrix.shape}"
                )
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def is_flat(self) -> bool:
        return self.model == "gaussian"

    @property
    def matrices(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in MATRICES if getattr(self, name) is not None}

    def rates(self, systems: int) -> np.ndarray:
        """For each system, what a score is multiplied by before the exponential."""
        if self.beta.shape not in ((), (1,), (systems,)):
            raise ValueError(f"beta has shape {self.beta.shape}, and there are {systems} system(s)")
        return np.broadcast_to(1 / self.width if self.is_flat else self.beta, systems)

    def heads(self, d: int) -> list[np.ndarray]:
        """Q, K and V, each with one matrix for every head."""
        given = {name: np.eye(d) for name in MATRICES} | self.matrices
        q, k, v = stacks = [x.reshape(-1, *x.shape[-2:]) for x in given.values()]
        heads, shapes = max(map(len, stacks)), ", ".join(f"{n} {x.shape}" for n, x in given.items())
        if q.shape[1:] != k.shape[1:] or q.shape[2] != d or v.shape[1:] != (d, d):
            raise ValueError(f"Q and K must be [rank, {d}] and V [{d}, {d}], but they are {shapes}")
        if any(len(x) not in (1, heads) for x in stacks):
            raise ValueError(f"the matrices disagree on the number of heads: {shapes}")
        check_count("the number of heads", heads, 1, MAX_HEADS)
        return [np.broadcast_to(x, (heads, *x.shape[1:])) for x in stacks]

    def settings(self) -> dict[str, Any]:
        """All but the matrices, as JSON."""
        names = (field.name for field in dataclasses.fields(self) if field.name not in MATRICES)
        return {name: np.asarray(getattr(self, name)).tolist() for name in names}


def random_heads(heads: int, d: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Normal Q and K that keep a vector's length on average, and a V that averages the heads."""
    shape = check_count("heads", heads, 1, MAX_HEADS), d, d
    q, k = np.random.default_rng([seed, 1]).standard_normal((2, *shape)) / d**0.5
    return {"Q": q, "K": k, "V": np.eye(d) / heads}
