"""The kinds of generated graph. Each function builds one, and returns its results."""

from collections.abc import Callable, Sequence

from ...compiler.graph import functions as f
from ...compiler.graph.buffers import View
from ...compiler.graph.builder import Body
from ...compiler.graph.expressions import Expr, as_index, below, fma, value_of, where
from ...compiler.graph.indices import Index, Indices
from ...compiler.graph.operators.attention import Heads
from ...compiler.graph.operators.attention_gradients import Gradients
from ...compiler.graph.operators.movement import concatenated, padded
from ...compiler.graph.operators.reductions import exponentials, extreme
from ...compiler.graph.problems import exact_precision
from ...compiler.graph.types import F32, S32
from .layers import Layers

Kind = Callable[[Layers], View | Sequence[View]]
KINDS: dict[str, Kind] = {}


def _kind(function: Kind) -> Kind:
    KINDS[function.__name__.replace("_", "-")] = function
    return function


def _elementwise(g: Layers, x: View, most: int = 3) -> View:
    for _ in range(g.rng.randint(0, most)):
        shapes = [x.shape, x.shape[-1:], (*x.shape[:-1], 1)]
        if g.chance(0.5):
            x = g.activation(x)
        else:
            shape = g.rng.choice(shapes)
            other = g.input(*shape, order=x.order if shape == x.shape else None)
            x = g.map(g.rng.choice([Expr.__add__, Expr.__mul__]), x, other)
    return x


def _middle(g: Layers, low: int = 10, high: int = 1 << 15) -> View:
    """To be reduced along axis 1."""
    length = g.size(low, high)
    inner = g.size(8, max(16, min(1 << 16, int(g.elements / length))))
    return g.input(
        g.leading(length, inner) if g.chance(0.6) else 1, length + (length % 1024 == 0), inner
    )


def _tokens(g: Layers, low: int = 64, high: int = 8192) -> View:
    width = g.size(low, high)
    return g.input(1, max(g.leading(width, 3), 3), width)


def _summary(g: Layers, x: View, term: Callable[[Expr], Expr] | None = None) -> View:
    return g.mean(x, [1], term) if g.chance(0.6) else g.reduce("max", x, [1], term)


def _chosen(i: Indices, words: View, size: int) -> Index:
    return as_index(words[i] & (1 << size.bit_length() - 1) - 1, size)  # pyright: ignore


@_kind
def activation(g: Layers) -> View:
    return g.activation(_elementwise(g, g.rows()))


@_kind
def channel_affine(g: Layers) -> View:
    x = g.images()
    return _elementwise(g, g.map(fma, x, g.per_channel(x), g.per_channel(x)), 1)


@_kind
def transpose(g: Layers) -> View:
    x = g.shuffled(g.rows(64, 1 << 14) if g.chance(0.4) else g.images(8, rank=2))
    y = g.graph.map(x.shape, x.__getitem__)
    return _elementwise(g, y, 1)


@_kind
def move(g: Layers) -> View:
    """Joins, pads, slices or enlarges."""
    x, way = g.images(rank=2), g.rng.randrange(4)
    (n, c, h, w), other = x.shape, g.input(*x.shape, order=x.order)

    shape, body = [
        ((n, 2 * c, h, w), concatenated(g.graph, [x, other], 1, g.type)),
        ((n, c, h + 2, w + 2), lambda i: padded(x, (*i[:2], i[2] - 1, i[3] - 1))),
        ((n, c, h // 2, w // 2), lambda i: x[i[0], i[1], i[2] * 2, i[3] * 2]),
        ((n, c, h * 2, w * 2), lambda i: x[i[0], i[1], i[2] // 2, i[3] // 2]),
    ][way]
    return g.like(x, body, shape)


@_kind
def embedding(g: Layers) -> View:
    table = g.rows(32, 8192)
    words = g.input(table.shape[0], type=S32)
    result = g.graph.map(table.shape, lambda i: table[_chosen(i[:1], words, table.shape[0]), i[1]])  # pyright: ignore
    return _elementwise(g, result, 1)


@_kind
def pool(g: Layers) -> View:
    x = g.images()
    if g.chance(0.3):
        x = g.activation(x)
    wide = [(8, 1, 4), (4, 4, 0)] * (len(x.shape) < 5) + [(7, 1, 0)] * (len(x.shape) < 5)
    return g.pool(x, *g.rng.choice([(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 0), *wide]))


@_kind
def depthwise(g: Layers) -> View:
    x = g.images(8, rank=g.rng.choice([1, 2, 2, 2]))
    return _elementwise(g, g.depthwise(x, g.rng.choice([3, 3, 3, 5]), g.rng.choice([1, 1, 2])), 1)


@_kind
def row_sum(g: Layers) -> View:
    x = _elementwise(g, g.rows(10, 1 << 20), 2)
    return g.map(lambda y: y, _summary(g, x))


@_kind
def column_sum(g: Layers) -> View:
    x = _elementwise(g, _middle(g), 1)
    return g.map(lambda y: y, _summary(g, x))


@_kind
def image_mean(g: Layers) -> View:
    x = _elementwise(g, g.images(8), 1)
    others = range(2, len(x.shape))
    return g.mean(x, g.rng.choice([others, [0, *others], [1]]))


@_kind
def loss(g: Layers) -> View:
    x = g.rows()
    return g.mean(x, [0, 1], lambda a, b: (a - b) * (a - b), g.input(*x.shape))


@_kind
def softmax(g: Layers) -> View:
    return g.softmax(_elementwise(g, g.rows(10, 1 << 19), 1), 1)


@_kind
def column_softmax(g: Layers) -> View:
    return g.softmax(_middle(g, high=4096), 1)


@_kind
def log_sum_exp(g: Layers) -> View:
    x = g.rows(16, 1 << 18) if g.chance(0.7) else _middle(g)
    top, total = exponentials(g.graph, x, [1], is_quick=True)
    return g.map(lambda a, b: a + f.log(b), top, total)


@_kind
def layer_norm(g: Layers) -> View:
    return g.layer_norm(_elementwise(g, g.rows(32, 1 << (14 if g.chance(0.7) else 21)), 1))


@_kind
def rms_norm(g: Layers) -> Sequence[View]:
    x = g.rows(32, 1 << 16)
    if g.chance(0.5):
        return [g.rms_norm(x)]
    total = g.map(Expr.__add__, x, g.input(*x.shape))
    return total, g.rms_norm(total)


@_kind
def rescale(g: Layers) -> View:
    """Divides by a norm."""
    x = g.rows(16, 1 << 17) if g.chance(0.6) else _middle(g, high=1024)
    return g.map(lambda y, size: y / size, x, _summary(g, x, abs))


@_kind
def argmax(g: Layers) -> View:
    x = g.rows(16, 1 << 18) if g.chance(0.6) else _middle(g)
    return g.map(lambda y: y, extreme(g.graph, "max", x, [1])[1], type=F32)


@_kind
def matrix_vector(g: Layers) -> View:
    weights = g.rows(64, 1 << 16)
    rows, columns = weights.shape
    vector = g.input(columns)
    if g.chance(0.3):
        weights = g.input(rows, columns, order=(1, 0))
    return g.mean(weights, [1], Expr.__mul__, vector)


@_kind
def packed_matrix_vector(g: Layers) -> View:
    group = g.rng.choice([32, 64, 128])
    columns = group * g.size(2, 128)
    rows = g.leading(columns // 2)
    words, scales = g.input(rows, columns // 8, type=S32), g.input(rows, columns // group)
    vector = g.input(columns)

    def term(i: Indices) -> Expr:
        field = (words[i[0], i[1] // 8] >> value_of(i[1] % 8 * 4, S32) & 15) - 8
        weight = (field.to(g.type) * scales[i[0], i[1] // group]).to(g.type)
        return (weight * vector[i[1:]]).to(g.type)

    return g.map(lambda y: y / columns, g.graph.reduce("add", (rows, columns), [1], term))


@_kind
def cumsum(g: Layers) -> View:
    x = _elementwise(g, g.rows(16, 1 << 18) if g.chance(0.7) else _middle(g), 1)
    return g.map(lambda y: y / x.shape[1], g.graph.scan("add", x.shape, 1, x.__getitem__))


@_kind
def linear(g: Layers) -> View:
    return _elementwise(g, g.linear(_tokens(g, 32, 1 << 14), g.size(16, 1 << 14)), 2)


@_kind
def batched_product(g: Layers) -> View:
    m, n, k = g.size(16, 2048), g.size(16, 2048), g.size(16, 2048)
    batch = g.leading(4, max(m * k, n * k, m * n))
    a, b = (g.input(batch, x, k, order=(0, 2, 1) if g.chance(0.4) else None) for x in (m, n))
    return g.matmul(a, b)


@_kind
def long_product(g: Layers) -> View:
    """As a weight's gradient is."""
    m, n = g.size(16, 2048), g.size(16, 1024)
    k, order = max(g.leading(max(m, n)), 16), (0, 2, 1) if g.chance(0.5) else None
    return g.matmul(g.input(1, m, k, order=order), g.input(1, n, k, order=order))


def _convolved(g: Layers, x: View | None = None) -> View:
    g.elements /= 1 if x else 2
    x = x or g.images(3 if g.chance(0.4) else 16, 1024 if g.chance(0.5) else 64)
    channels = x.shape[1]
    taps = g.rng.choice([1, 1, 3, 3, 3, 3, 3, 5, 7][: 7 if len(x.shape) > 4 else 9])
    filters = g.size(max(8, channels // 4), max(128, min(4 * channels, 2048)))
    return g.convolution(x, filters, taps, 2 if g.chance(0.2) else 1)


@_kind
def convolution(g: Layers) -> View:
    y = _convolved(g)
    return _elementwise(g, y, 2)


@_kind
def grouped_convolution(g: Layers) -> View:
    x, groups = g.images(16, 512), g.rng.choice([2, 4, 8])
    x = g.input(x.shape[0], -(-x.shape[1] // groups) * groups, *x.shape[2:], order=x.order)
    return g.convolution(x, g.size(8, 64), 3, g.rng.choice([1, 2]), groups, g.chance(0.3))


def _enlarged(g: Layers) -> View:
    g.elements /= 6
    x = g.images(3 if g.chance(0.3) else 16, 256)
    taps, stride = g.rng.choice([(3, 1), (3, 1), (3, 2), (3, 2), (4, 2), (2, 2), (5, 1), (5, 2)])
    return g.convolution(x, g.size(8, 256), taps, stride, transposed=True)


@_kind
def transposed_convolution(g: Layers) -> View:
    return _elementwise(g, _enlarged(g), 2)


def _heads(g: Layers, is_decoding: bool) -> Heads:
    heads = g.size(1, 32)
    depth = g.rng.choice([32, 64, 64, 80, 128, 128, 256][: 1 if g.small else 7])
    keys, group = g.size(64, 8192), g.rng.choice([1, 1, 4])
    queries = g.size(1, 8) if is_decoding else keys if g.chance(0.8) else g.size(64, 4096)
    images = g.leading(heads, keys, depth, 2, most=130)
    order = (0, 2, 1, 3) if g.chance(0.5) else None
    q = g.input(images, heads * group, queries, depth, order=order)
    k, v = (g.input(images, heads, keys, depth, order=order) for _ in "kv")
    return Heads(
        q, k, v, None, queries == keys and g.chance(0.4), depth**-0.5, exact_precision(g.type)
    )


@_kind
def attention(g: Layers) -> View:
    heads = _heads(g, g.chance(0.25))
    return _stored(g, heads.attended(g.graph, heads.queries.strides)[0], heads.queries)


def _stored(g: Layers, result: View | Body, like: View) -> View:
    if isinstance(result, View):
        return result
    return g.graph.map(like.shape, lambda i: result(i).to(g.type))


@_kind
def attention_gradients(g: Layers) -> Sequence[View]:
    heads = _heads(g, False)
    shape = heads.queries.shape
    # Any statistics will do, so long as the denominator is positive and no exponential overflows.
    given = (g.input(*shape[:3], 1, type=F32) for _ in "ab")
    statistics = [g.map(lambda y: abs(y) + 6, x, type=F32) for x in given]
    strides = [x.strides for x in heads[:3]]
    gradients = Gradients(heads, g.graph, g.input(*shape), [g.input(*shape), *statistics])
    return [_stored(g, *pair) for pair in zip(gradients.all(strides), heads[:3], strict=True)]


@_kind
def batch_norm(g: Layers) -> View:
    x = g.images(8)
    axes = [0] * g.chance(0.7) + [*range(2, len(x.shape))]
    return _elementwise(g, g.normalised(x, axes, g.per_channel(x), g.per_channel(x)), 1)


@_kind
def norm_gradients(g: Layers) -> Sequence[View]:
    x = g.rows(128, 1 << 14)
    gradient, weight = g.input(*x.shape), g.input(x.shape[1])
    inverse = g.input(x.shape[0], 1, type=F32)
    shared = g.mean(x, [1], lambda y, d, w: y * d * w, gradient, weight)
    own = g.map(
        lambda y, d, w, r, s: (d * w - y * s * r * r) * r, x, gradient, weight, inverse, shared
    )
    return own, g.mean(x, [0], lambda y, d, r: y * d * r, gradient, inverse)


@_kind
def two_readers(g: Layers) -> Sequence[View]:
    x = g.activation(_elementwise(g, g.rows(64, 1 << 14)))
    return g.mean(x, [0]), g.softmax(x, 1) if g.chance(0.5) else g.mean(x, [1])


@_kind
def mlp(g: Layers) -> View:
    x = _tokens(g, 64, 4096)
    return g.linear(g.activation(g.linear(x, g.size(128, 8192))), x.shape[2])


@_kind
def norm_linear(g: Layers) -> View:
    x = g.rng.choice([g.layer_norm, g.rms_norm, g.activation])(_tokens(g, 128, 4096))
    return g.linear(x, g.size(64, 8192))


@_kind
def linear_reduce(g: Layers) -> View:
    y = _elementwise(g, g.linear(_tokens(g, 64, 8192), g.size(16, 8192)), 1)
    ways = [
        lambda: g.softmax(y, 2),
        lambda: g.layer_norm(y),
        lambda: g.mean(y, [g.rng.choice([1, 2])]),
    ]
    return g.rng.choice(ways)()


@_kind
def linear_norm(g: Layers) -> View | Sequence[View]:
    """The end of a narrow transformer's block. One tile may hold whole rows."""
    y = g.linear(_tokens(g, 256, 4096), g.size(272, 384))
    y = g.map(Expr.__add__, y, g.input(*y.shape)) if g.chance(0.7) else y
    normalised = g.rng.choice([g.layer_norm, g.rms_norm])(y)
    return (y, normalised) if g.chance(0.4) else normalised


@_kind
def two_convolutions(g: Layers) -> View:
    x = g.activation(_convolved(g) if g.chance(0.7) else g.images(8, 256))
    return _convolved(g, g.pool(x, 2, 2) if g.chance(0.2) else x)


@_kind
def convolution_pool(g: Layers) -> View:
    y = _elementwise(g, _convolved(g) if g.chance(0.7) else _enlarged(g), 1)
    return g.pool(y, *g.rng.choice([(2, 2), (2, 2), (4, 4), (3, 2, 1)]))


@_kind
def convolution_reduce(g: Layers) -> View:
    y = _elementwise(g, _convolved(g) if g.chance(0.6) else _enlarged(g), 1)
    places, way = [*range(2, len(y.shape))], g.rng.randrange(4)
    if way < 2:
        return g.mean(y, places if way else [1])
    if way == 2:
        return g.softmax(y, 1)
    return g.normalised(y, [0, *places], g.per_channel(y), g.per_channel(y))


@_kind
def rope(g: Layers) -> View:
    heads, length, depth = g.size(4, 32), g.size(128, 4096), g.rng.choice([64, 96, 128])
    x = g.input(g.leading(heads, length, depth), heads, length, depth)
    cosines, sines, half = g.input(length, depth), g.input(length, depth), depth // 2

    def body(i: Indices) -> Expr:
        other = x[(*i[:3], (i[3] + half) % depth)].widened
        return fma(where(below(i[3], half), -other, other), sines[i], x[i] * cosines[i]).to(g.type)

    return g.graph.map(x.shape, body)


@_kind
def cross_entropy(g: Layers) -> View:
    x = g.rows(100, 1 << 17)
    labels = g.input(x.shape[0], type=S32)
    top, total = exponentials(g.graph, x, [1], is_quick=True)
    return g.graph.map(
        top.shape,
        lambda i: top[i] + f.log(total[i]) - x[i[0], _chosen(i[:1], labels, x.shape[1])],  # pyright: ignore
    )


@_kind
def group_norm(g: Layers) -> View:
    groups, each, side = g.rng.choice([4, 8, 32]), g.size(2, 16), g.size(16, 128)
    x = g.input(g.leading(groups, each, side, side), groups, each, side * side)
    return g.activation(g.normalised(x, [2, 3], *(g.input(groups, each, 1) for _ in "ab")))


@_kind
def gated_mlp(g: Layers) -> View:
    x, inner = _tokens(g, 256, 4096), g.size(512, 8192)
    return g.linear(
        g.map(Expr.__mul__, g.activation(g.linear(x, inner)), g.linear(x, inner)), x.shape[2]
    )


@_kind
def separable_block(g: Layers) -> View:
    g.elements /= 4
    x = g.images(16, 192, rank=2)
    wide = g.activation(g.convolution(x, 4 * x.shape[1], 1))
    return g.map(
        Expr.__add__, g.convolution(g.activation(g.depthwise(wide, 3, 1)), x.shape[1], 1), x
    )
