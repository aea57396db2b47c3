"""Tasks over whole arrays, and the environments in which kernels are written and tuned."""

from ..checking.kernel_verifier import KernelVerifier
from ..tasks.examples import with_examples
from ..tasks.kernel_task import KernelTask
from ..tasks.suites.kernels import KERNELS
from .schedule import ScheduleEnv
from .writing import KernelEnv

__all__ = ["KERNELS", "KernelEnv", "KernelTask", "KernelVerifier", "ScheduleEnv", "with_examples"]
