"""The policy, and its file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ...envs.elementwise.scorer import Scorer
from ...envs.tasks.base import digest
from ...files import FileError
from ...grammar.vocabulary import Word, prior
from ..common.policy_files import POLICY, check_owner
from .episodes import HORIZON, Observation
from .features import FEATURES

SHIPPED = Path(__file__).with_name("policy.npz")
_VALUE, _CONTEXT = 96, 192


class Policy(nn.Module):
    """Embeds each value, pools them, and points at one of them or names another token.

    Its logits are added to the grammar's prior, so before training it writes random programs.
    """

    def __init__(self, words: Sequence[Word]) -> None:
        super().__init__()
        self._prior = torch.tensor(prior(words), dtype=torch.float32).log()
        self.features = nn.Linear(FEATURES + 2, _VALUE)
        self.makers = nn.Embedding(len(words), _VALUE)
        self.value_layer = nn.Linear(_VALUE, _VALUE)
        self.symbols = nn.EmbeddingBag(5 * len(words) + 6 * HORIZON, _CONTEXT, mode="sum")
        self.pooled = nn.Linear(4 * _VALUE, _CONTEXT)
        self.context_layer = nn.Linear(_CONTEXT, _CONTEXT)
        self.logits, self.pointer = nn.Linear(_CONTEXT, len(words)), nn.Linear(_CONTEXT, _VALUE)
        self.critic = nn.Linear(_CONTEXT, 1)
        for table in (self.makers, self.symbols):
            nn.init.normal_(table.weight, std=0.1)
        for head in (self.logits, self.pointer, self.critic):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)

    def forward(self, observation: Observation) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probability of each token, and the return to expect."""
        features, makers, names, written, position, allowed = map(torch.from_numpy, observation)
        count, tokens = int((makers > 0).sum(1).max()), len(self._prior)
        features, makers, names = features[:, :count], makers[:, :count], names[:, :count]
        values = torch.relu(self.features(2 * features) + self.makers(makers))
        values = torch.relu(values + self.value_layer(values)) * (makers > 0)[..., None]
        read = (names[:, :, None] == written[:, None]).sum(2)
        weights = torch.stack(
            [(makers > 0) / (makers > 0).sum(1, keepdim=True), features[..., -1], read], 1
        )
        pooled = torch.cat([(weights @ values).flatten(1), values.amax(1)], 1)
        place = 5 * tokens + 6 * position[:, :1] + position[:, 1:]
        symbols = torch.cat([written + tokens * torch.arange(5), place], 1)
        context = torch.relu(self.pooled(pooled) + self.symbols(symbols))
        context = context + torch.relu(self.context_layer(context))
        pointing = (values @ self.pointer(context)[..., None])[..., 0] / _VALUE**0.5
        logits = (self.logits(context) + self._prior).scatter_add(1, names, pointing)
        logits = logits.masked_fill(~allowed, -1e9)
        return logits.log_softmax(1), self.critic(context.detach())[:, 0]


def save_policy(path: Path, policy: Policy, scorer: Scorer, training: dict[str, Any]) -> None:
    fields = {"tokens": [x.text for x in scorer.words], "grammar": scorer.language.digest}
    arrays = {name: x.numpy().astype(np.float16) for name, x in policy.state_dict().items()}
    POLICY.write_arrays(path, fields | {"training": training}, arrays)


def _for_tokens(arrays: dict[str, np.ndarray], stored: int, wanted: int) -> dict[str, np.ndarray]:
    """An instruction that is newer than the policy gets zeros, and so is left to the prior."""

    def resized(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows, np.zeros((wanted, *rows.shape[1:]), rows.dtype)])[:wanted]

    *by_slot, places = np.split(arrays["symbols.weight"], stored * np.arange(1, 6))
    changed = {x: resized(arrays[x]) for x in ("makers.weight", "logits.weight", "logits.bias")}
    return arrays | changed | {"symbols.weight": np.concatenate([*map(resized, by_slot), places])}


def load_policy(path: Path, policy: Policy, scorer: Scorer) -> tuple[str, bool]:
    """Fills in the weights. Returns the file's hash, and whether it was made under this grammar."""
    check_owner(path, "ppo")
    fields, arrays = POLICY.read_arrays(path)
    stored, wanted = fields.get("tokens"), [word.text for word in scorer.words]
    if not (isinstance(stored, list) and stored and stored[: len(wanted)] == wanted[: len(stored)]):
        raise FileError(
            f"the policy {path} does not fit the grammar, because it has other tokens: "
            "make one with `ptxgym pretrain`, or use --without pretraining"
        )
    try:
        arrays = _for_tokens(arrays, len(stored), len(wanted))
        policy.load_state_dict({name: torch.tensor(x).float() for name, x in arrays.items()})
    except (RuntimeError, TypeError, KeyError, ValueError, IndexError):
        raise FileError(f"{path} is damaged: it has other layers than a policy has") from None
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise FileError(f"{path} is damaged: some weights are not finite")
    return digest(path.read_bytes()), fields.get("grammar") == scorer.language.digest
