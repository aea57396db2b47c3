"""Tasks, Gymnasium environments, and the checking and timing of programs."""

import gymnasium

from .batch import Outcome, SynthesisBatch
from .loading import SUITES, find_task
from .observations import observe
from .scorer import Scorer
from .synthesis import SynthesisEnv
from .task import Task
from .types import F32, S32, U32, BF16x2, F16x2, TaskError
from .verdict import Evidence, Verdict
from .verifier import Verifier, score

gymnasium.register("Synthesis-v0", entry_point="ptxgym.envs:SynthesisEnv")

__all__ = [
    "F32",
    "S32",
    "SUITES",
    "U32",
    "BF16x2",
    "Evidence",
    "F16x2",
    "Outcome",
    "Scorer",
    "SynthesisBatch",
    "SynthesisEnv",
    "Task",
    "TaskError",
    "Verdict",
    "Verifier",
    "find_task",
    "observe",
    "score",
]
