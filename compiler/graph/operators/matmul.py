"""Matmuls, as nodes for the tensor cores, or as reductions where those would not pay."""

import math

from ....ptx_kernels.launching import round_up
from ..buffers import Shape, View
from ..builder import Body, GraphBuilder
from ..expressions import Expr
from ..indices import Indices
from ..problems import Contraction, Window

LEAST_MULTIPLICATIONS, _LEAST_SIDE = 1 << 15, 3
_CHEAP_COPY = 16  # An operand so many times smaller than the other costs little to transpose.


def batched_matmul(graph: GraphBuilder, a: Body, b: Body, sizes: Shape, precision: str) -> View:
    """Each side takes (batch, line, k). The result is [batch, line of a, line of b]."""
    batch, m, n, k = sizes
    problem = Contraction(batch, 1, k, n, (Window(m, m),), precision)
    sides = (lambda i: a((i[0], i[2], i[1]))), (lambda i: b(i[:3]))
    return graph.contraction(problem, *sides, (m * n, 1, n)).permuted((0, 2, 1))


def _goes_down(a: View, b: View, precision: str) -> bool:
    """Whether `a` gives the kernel's rows.

    A tile can have few columns. An operand that gives the columns must be stored first if it is
    split, or if it is in TF32 and does not lie along k.
    """
    rows, columns = a.shape[1], b.shape[1]
    if min(rows, columns) <= 64 or precision == "split":
        return rows >= columns
    is_padded = round_up(rows, 64) > 1.2 * round_up(rows, 16)  # Only columns come in sixteens.
    if is_padded and "16" in precision and columns >= 16 * rows:
        return False
    if precision != "tf32" or b.strides[2] == 1:
        return True
    return rows >= columns * (_CHEAP_COPY if a.strides[2] == 1 else 1)


def _oriented(graph: GraphBuilder, a: View, b: View, precision: str) -> View:
    """As `batched_matmul`, with the side down the kernel's rows that suits it."""
    (batch, m, k), n = a.shape, b.shape[1]
    if _goes_down(a, b, precision):
        return batched_matmul(graph, a.__getitem__, b.__getitem__, (batch, m, n, k), precision)
    problem = Contraction(batch, 1, k, m, (Window(n, n),), precision)
    sides = (lambda i: b[i[0], i[2], i[1]]), (lambda i: a[i[:3]])
    return graph.contraction(problem, *sides, (m * n, n, 1))


def _with_batch(x: View) -> View:
    return x if x.shape[2:] else View(x.buffer, (1, *x.shape), (0, *x.strides), x.offset)


def matmul(graph: GraphBuilder, a: View, b: View, precision: str) -> Body:
    """Of two matrices, or two batches of them. Its elements have the type of the sums."""
    *outer, m, k = a.shape
    n = b.shape[-1]
    is_large = math.prod(a.shape) * n >= LEAST_MULTIPLICATIONS and m * n * k >= 512
    if a.type.is_float and is_large and min(m, n, k) >= _LEAST_SIDE:
        result = _oriented(graph, _with_batch(a), _with_batch(b).permuted((0, 2, 1)), precision)
        return lambda i: result[i if outer else (0, *i)]

    def term(i: Indices) -> Expr:
        *batch, row, column, step = i
        return a[(*batch, row, step)] * b[(*batch, step, column)]

    total = graph.reduce("add", (*outer, m, n, k), [len(a.shape)], term)
    return lambda i: total[(*i, 0)]
