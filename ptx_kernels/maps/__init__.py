"""Feature maps: their layouts, pooling, batch norm and residual addition."""

from .channels import Ending
from .layouts import Maps
