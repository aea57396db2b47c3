"""Many searches, on a pool of processes or on Ray, with a summary across seeds."""

from .run import sweep
from .summary import Summary
