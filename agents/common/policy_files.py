"""A run's `policy.npz`, from which another run can start."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...files import FileError, Format

POLICY_FILE = "policy.npz"
POLICY = Format("ptxgym-policy", 1)  # the default agent's
PPO_POLICY = Format("ptxgym-ppo-policy", 1)  # a stock MaskablePPO's
KERNEL_WRITER, PLAIN_PPO = "the kernel writer", "plain-ppo"


def owner_of(path: Path) -> str:
    """The agent whose network a file holds."""
    try:
        return str(PPO_POLICY.read_arrays(path)[0].get("agent"))
    except FileError:
        POLICY.read_arrays(path)
        return "ppo"


def check_owner(path: Path, agent: str) -> None:
    if (owner := owner_of(path)) != agent:
        raise FileError(f"{path} is a policy of {owner}, and not of {agent}")


def write_policy(path: Path, agent: str, tokens: Sequence[str], policy: Any) -> None:
    """Layers that the actor and the critic share are stored once."""
    arrays = {name: x.detach().numpy() for name, x in policy.named_parameters()}
    PPO_POLICY.write_arrays(path, {"agent": agent, "tokens": list(tokens)}, arrays)


def read_policy(path: Path, agent: str, tokens: Sequence[str]) -> dict[str, np.ndarray]:
    check_owner(path, agent)
    fields, arrays = PPO_POLICY.read_arrays(path)
    stored = fields.get("tokens")
    if not (isinstance(stored, list) and stored and stored == list(tokens[: len(stored)])):
        raise FileError(f"the policy {path} does not fit this run, because it has other tokens")
    for name in ("action_net.weight", "action_net.bias"):
        if name in arrays and arrays[name].ndim:  # A newer instruction is left to the prior.
            more = np.zeros((len(tokens) - len(stored), *arrays[name].shape[1:]), np.float32)
            arrays[name] = np.concatenate([arrays[name], more])
    if not all(x.dtype == np.float32 and np.isfinite(x).all() for x in arrays.values()):
        raise FileError(f"{path} is damaged: some weights are not finite floats")
    return arrays


def set_weights(policy: Any, arrays: Mapping[str, np.ndarray], path: Path) -> None:
    weights = {name: x.detach().numpy() for name, x in policy.named_parameters()}
    if {name: x.shape for name, x in arrays.items()} != {n: x.shape for n, x in weights.items()}:
        raise FileError(f"the policy {path} does not fit this run, because it has other layers")
    for name, values in weights.items():
        values[...] = arrays[name]
