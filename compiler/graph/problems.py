"""The sizes of what runs on the tensor cores. A matmul is a convolution with one tap."""

import math
from typing import NamedTuple

from . import functions as f
from .buffers import Shape
from .expressions import Expr, apply
from .indices import Variable
from .types import BF16, F16, F32, F64, Type

# How a matmul multiplies, and the type that it keeps its operands in. `split` is exact float32.
PRECISIONS = {"f16": F16, "bf16": BF16, "tf32": F32, "split": F32, "f32": F32, "f64": F64}


class Window(NamedTuple):
    """One axis of a convolution."""

    size: int  # of the input
    length: int  # of the result
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.padding, self.size) == (1, 1, 0, self.length)


class Contraction(NamedTuple):
    """out[sample, filter, *place] = Σ a[sample, channel, *at] · b[sample, filter, channel, *tap]

    `at` is `stride · place + dilation · tap - padding`. If it is transposed, `place` and `at`
    change roles. `channels` and `filters` are those of one group, and so is the channel of b.
    """

    batch: int
    groups: int
    channels: int
    filters: int
    windows: tuple[Window, ...]
    precision: str
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        return self.batch, self.groups * self.filters, *(window.length for window in self.windows)

    @property
    def a_variables(self) -> tuple[Variable, ...]:
        sizes = self.batch, self.groups * self.channels, *(window.size for window in self.windows)
        return tuple(Variable(f"a{axis}", size) for axis, size in enumerate(sizes))

    @property
    def b_variables(self) -> tuple[Variable, ...]:
        sizes = *self.shape[:2], self.channels, *(window.taps for window in self.windows)
        return tuple(Variable(f"b{axis}", size) for axis, size in enumerate(sizes))

    @property
    def is_pointwise(self) -> bool:
        return all(window.is_pointwise for window in self.windows)

    @property
    def is_plain_matmul(self) -> bool:
        return len(self.windows) == 1 and self.groups == 1 and self.windows[0].is_pointwise

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def multiplications(self) -> int:
        places = (window.size if self.transposed else window.length for window in self.windows)
        return math.prod((*self.shape[:2], *places, self.channels, self.taps))


class AttentionProblem(NamedTuple):
    """A block holds some of `q_len` lines, and streams `kv_len` others past them.

    Those are the queries and the keys, except in the kernel for the keys' gradients, which holds
    the keys and streams the queries.
    """

    batch: int
    heads: int
    q_len: int
    kv_len: int
    depths: tuple[int, ...]  # of each score's pair
    widths: tuple[int, ...]  # of each summed operand
    precision: str
    scales: tuple[float, ...] = (1,)  # of the sums
    exponent: float = 0  # the factor of a softmax's logits, if there is a softmax
    splits: int = 1  # of `kv_len`, each with results of its own
    skips_first: bool = False  # whether later blocks are likely to start later,
    skips_last: bool = False  # or earlier ones to end earlier
    granule: Shape = ()  # if any, the held and streamed lines of a mask's block, which tiles divide
    sums_others: bool = False  # whether, with no softmax, it sums other lines than it scores

    @property
    def variables(self) -> tuple[Variable, ...]:
        sizes = self.batch, self.heads, self.q_len, self.kv_len, self.splits
        return tuple(map(Variable, ("sample", "head", "q", "kv", "split"), sizes))

    @property
    def type(self) -> Type:
        """The type of the sums."""
        return PRECISIONS[self.precision].compute_type

    @property
    def multiplications(self) -> int:
        scores = self.batch * self.heads * self.q_len * self.kv_len
        return scores * (sum(self.depths) + sum(self.widths))

    def is_tiled_by(self, held: int, streamed: int) -> bool:
        """Whether a tile of so many lines lies within one block of the mask."""
        return not any(
            size % tile for size, tile in zip(self.granule, (held, streamed), strict=False)
        )

    def score(self, number: int) -> Expr:
        return Expr("score", self.type, number)

    @property
    def share(self) -> Expr:
        """It stands for a logit's exponential."""
        return Expr("share", self.type, 0)

    @property
    def sum(self) -> Expr:
        """It stands for an element of a result, in an epilogue."""
        return Expr("sum", self.type, 0)

    def exp(self, x: Expr, factor: float = 1) -> Expr:
        if PRECISIONS[self.precision].bits > 16:
            return f.exp(x * factor)
        return apply("quickexp2", x * (factor / math.log(2)))


def coordinate(size: int) -> Variable:
    """It counts along a line of one of attention's operands."""
    return Variable("k", size)


def exact_precision(type: Type) -> str:
    """The one in which matmuls of a type lose nothing."""
    return "split" if type is F32 else type.name.lower()


def precision_on(unit: str, precision: str) -> str:
    """The ordinary cores multiply all but float64 in float32."""
    return "f32" if unit == "fma" and precision != "f64" else precision
