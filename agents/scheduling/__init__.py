"""Learns to schedule kernels for one card: it collects timings, fits a cost model, and trains."""

import os
from typing import TYPE_CHECKING, Any

from ...compiler.scheduling.learned.networks import SHIPPED

if TYPE_CHECKING:
    from sb3_contrib import MaskablePPO

__all__ = ["load_policy"]


def load_policy(folder: str | os.PathLike[str] = SHIPPED, env: Any = None) -> "MaskablePPO":
    """A stored policy as a `MaskablePPO`, to use or to train further. Nothing is unpickled.

    It is the one for `env`, which is `Compile-v0` by default, or else `CompileModel-v0`.
    """
    from .train import stored_model  # The workers that collect timings need no PyTorch.

    return stored_model(folder, env)
