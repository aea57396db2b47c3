"""Tasks, Gymnasium environments, and the checking and timing of programs."""

import gymnasium

from .batch import Outcome, SynthesisBatch
from .kernels import KERNELS, KernelEnv, KernelTask, KernelVerifier, ScheduleEnv
from .loading import SUITES, find_task
from .observations import observe
from .scorer import Scorer
from .synthesis import SynthesisEnv
from .task import Task
from .types import BF16, F16, F32, S32, U32, BF16x2, F16x2, TaskError
from .verdict import Evidence, Verdict
from .verifier import Verifier, score

gymnasium.register("Synthesis-v0", entry_point="ptxgym.envs:SynthesisEnv")
gymnasium.register("Kernel-v0", entry_point="ptxgym.envs:KernelEnv")
gymnasium.register("Kernel-v1", entry_point="ptxgym.envs:KernelEnv", kwargs={"version": 1})
gymnasium.register("Schedule-v0", entry_point="ptxgym.envs:ScheduleEnv", nondeterministic=True)

__all__ = [
    "BF16",
    "F16",
    "F32",
    "KERNELS",
    "S32",
    "SUITES",
    "U32",
    "BF16x2",
    "Evidence",
    "F16x2",
    "KernelEnv",
    "KernelTask",
    "KernelVerifier",
    "Outcome",
    "ScheduleEnv",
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
