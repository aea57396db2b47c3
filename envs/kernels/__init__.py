"""Tasks over whole arrays, and the environments in which kernels are written and tuned."""

from .examples import with_examples
from .schedule import ScheduleEnv
from .suite import KERNELS
from .task import KernelTask
from .verifier import KernelVerifier
from .writing import KernelEnv

__all__ = ["KERNELS", "KernelEnv", "KernelTask", "KernelVerifier", "ScheduleEnv", "with_examples"]
