"""A whole run: search, verify, race and report."""

from .report import Report
from .run import train
