"""A whole run: search, verify, race and report. `python -m ptxgym.agents.train` is `ptxgym train`."""

from .report import Report
from .run import train

__all__ = ["Report", "train"]
