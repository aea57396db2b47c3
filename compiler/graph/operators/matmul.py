"""Matmuls and convolutions. They are one kind of node: a matmul has one window, of one tap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..expressions import Expr, where
from ..indices import Index, Variable
from ..nodes import PRODUCT, Body, Graph, Shape, View, permuted
from ..terms import substitution
from ..types import BF16, F16, F32, F64, Type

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


class Contraction(NamedTuple):
    """out[image, filter, *place] = Σ a[image, channel, *at] · b[image, filter, channel, *tap]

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
        return self.batch, self.groups * self.filters, *(x.length for x in self.windows)

    @property
    def a_variables(self) -> tuple[Variable, ...]:
        sizes = self.batch, self.groups * self.channels, *(x.size for x in self.windows)
        return tuple(Variable(f"a{axis}", size) for axis, size in enumerate(sizes))

    @property
    def b_variables(self) -> tuple[Variable, ...]:
        sizes = *self.shape[:2], self.channels, *(x.taps for x in self.windows)
        return tuple(Variable(f"b{axis}", size) for axis, size in enumerate(sizes))

    @property
    def is_plain_matmul(self) -> bool:
        (size, length, *rest), *more = self.windows
        return not more and self.groups == 1 and size == length and rest[:3] == [1, 1, 0]

    @property
    def multiplications(self) -> int:
        places = (x.size if self.transposed else x.length for x in self.windows)
        terms = self.channels * math.prod(x.taps for x in self.windows)
        return math.prod((*self.shape[:2], *places, terms))


def at(operand: Expr, variables: Sequence[Variable], indices: Sequence[Index]) -> Expr:
    return substitution(dict(zip(variables, indices, strict=True)))(operand)


def contraction(graph: Graph, problem: Contraction, a: Body, b: Body, strides: Shape) -> View:
    """The result has the type of the sums."""
    sides = ((a, problem.a_variables), (b, problem.b_variables))
    type: Type = PRECISIONS[problem.precision].compute_type
    body = Expr("operands", type, *(x(tuple(y.index for y in own)) for x, own in sides))
    layout = {"space": problem.shape, "shape": problem.shape, "strides": strides}
    return graph.add(PRODUCT, type, body=body, detail=problem, **layout).view


def batched_matmul(graph: Graph, a: Body, b: Body, sizes: Shape, precision: str) -> View:
    """Each side takes (batch, line, k). The result is [batch, line of a, line of b]."""
    batch, m, n, k = sizes
    problem = Contraction(batch, 1, k, n, (Window(m, m),), precision)
    sides = (lambda i: a((i[0], i[2], i[1]))), (lambda i: b(i[:3]))
    return permuted(contraction(graph, problem, *sides, (m * n, 1, n)), (0, 2, 1))


def _goes_down(a: View, b: View) -> bool:
    """Whether `a` gives the kernel's rows.

    A tile can have few columns, and a float32 operand that gives the columns must be stored first.
    """
    rows, columns = a.shape[1], b.shape[1]
    if min(rows, columns) <= 64:
        return rows >= columns
    if a.type is not F32:
        return True
    return rows * (1 + 2 * (a.strides[2] == 1)) >= columns * (1 + 2 * (b.strides[2] == 1))


def matmul(graph: Graph, a: View, b: View, precision: str) -> View:
    """As `batched_matmul`, with the side down the kernel's rows that suits it."""
    (batch, m, k), n = a.shape, b.shape[1]
    if _goes_down(a, b):
        return batched_matmul(graph, a.__getitem__, b.__getitem__, (batch, m, n, k), precision)
    problem = Contraction(batch, 1, k, m, (Window(n, n),), precision)
    sides = (lambda i: b[i[0], i[2], i[1]]), (lambda i: a[i[:3]])
    return contraction(graph, problem, *sides, (m * n, n, 1))


def exact_precision(type: Type) -> str:
    """The one in which matmuls of a type lose nothing."""
    return "split" if type is F32 else type.name.lower()


def precision_on(unit: str, precision: str) -> str:
    """The ordinary cores multiply all but float64 in float32."""
    return "f32" if unit == "fma" and precision != "f64" else precision


def split_part(x: Expr, is_low: Expr) -> Expr:
    """As the macro `split_tf32` does it."""
    is_small, bits = abs(x) < 3.4020056e38, x.reinterpreted()
    high = where(is_small, bits + 0x1000, bits) & -0x2000
    high = where(abs(x).eq(math.inf), high & ~0x40000000, high).reinterpreted()
    low = (x - high).reinterpreted()
    return where(is_low, where(is_small, low + 0x1000, low).reinterpreted(), high)
