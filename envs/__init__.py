"""Tasks, Gymnasium environments, and the checking and timing of programs."""

import gymnasium

from .checking.kernel_verifier import KernelVerifier
from .checking.verdict import Evidence, Verdict
from .checking.verifier import Verifier
from .compiling.episodes import CompileEnv
from .compiling.models.episodes import CompileModelEnv
from .compiling.timings import Timings, load_timings
from .elementwise.batch import Outcome, SynthesisBatch
from .elementwise.observations import observe
from .elementwise.scorer import Scorer
from .elementwise.synthesis import SynthesisEnv
from .kernels.schedule import ScheduleEnv
from .kernels.writing import KernelEnv
from .problems.loading import load_problem
from .rewards.dialogue import KernelChatEnv
from .rewards.pool import score
from .tasks.kernel_task import KernelTask
from .tasks.loading import SUITES, find_task
from .tasks.suites.kernels import KERNELS
from .tasks.task import Task
from .tasks.types import BF16, F16, F32, S32, U32, BF16x2, F16x2, TaskError

gymnasium.register("Synthesis-v1", entry_point="ptxgym.envs:SynthesisEnv")
gymnasium.register("Kernel-v1", entry_point="ptxgym.envs:KernelEnv")
gymnasium.register("Schedule-v0", entry_point="ptxgym.envs:ScheduleEnv", nondeterministic=True)
gymnasium.register("Compile-v0", entry_point="ptxgym.envs:CompileEnv")
gymnasium.register("CompileModel-v0", entry_point="ptxgym.envs:CompileModelEnv")
gymnasium.register("KernelChat-v0", entry_point="ptxgym.envs:KernelChatEnv", nondeterministic=True)

__all__ = [
    "BF16",
    "F16",
    "F32",
    "KERNELS",
    "S32",
    "SUITES",
    "U32",
    "BF16x2",
    "CompileEnv",
    "CompileModelEnv",
    "Evidence",
    "F16x2",
    "KernelChatEnv",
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
    "Timings",
    "Verdict",
    "Verifier",
    "find_task",
    "load_problem",
    "load_timings",
    "observe",
    "score",
]
