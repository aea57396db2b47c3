"""The backend uses private names of PyTorch's, which any release may remove."""

import contextlib
from collections.abc import Iterator

import torch

WORKING = "2.11 to 2.13"


@contextlib.contextmanager
def naming_versions() -> Iterator[None]:
    """If PyTorch lacks a name, the error says which of its versions work."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        owner = error.name if isinstance(error, ImportError) else getattr(error.obj, "__name__", "")
        if str(owner).partition(".")[0] != "torch":
            raise
        versions = f"works with PyTorch {WORKING}, and this is {torch.__version__}"
        raise ImportError(f"ptxgym's backend {versions}: {error}") from error
