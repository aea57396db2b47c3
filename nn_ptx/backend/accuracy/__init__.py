"""Whether results are right: no further from float64's than about twice eager PyTorch's are."""

from .calls import CallCheck, check_call
from .comparison import Verdict, WrongResultError, check, relative_error
from .references import in_float64
