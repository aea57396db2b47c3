import numpy as np
import pytest

from ptxgym.ptx_kernels.launching import Launches
from ptxgym.ptx_kernels.particles.attention import Narrow, Tensor, Tiled, Wide, add_attention
from support.kernels import poisoned


def check(device, n, d, dtype, form=None, heads=1, scales=(-3, 9), **options):
    rng = np.random.default_rng([n, d])
    queries, points = (
        (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(dtype)
        for x in (rng.standard_normal((2, rows, d)) for rows in (n * heads, n))
    )
    queries = points if options.get("bounded") else queries
    launches, out = Launches(), poisoned(device, queries.shape, dtype)
    arrays = [device.to_device(x) for x in (queries, points, np.array(scales, dtype))]
    add_attention(launches, *arrays[:2], out, arrays[2], form=form, **options)
    launches()

    some = np.unique(np.linspace(0, n * heads - 1, 300).astype(int))
    q, x = queries[:, some].astype(float), points.astype(float)
    scores = q @ x.mT
    if options.get("distance"):
        scores = 2 * scores - (q * q).sum(-1)[..., None] - (x * x).sum(-1)[:, None]
    weights = np.exp2(scores * np.reshape(scales, (2, 1, 1)))
    if options.get("causal"):
        weights *= np.arange(n) <= some[:, None] // heads
    total = weights.sum(-1, keepdims=True)
    scale = 1 if options.get("normalise", True) else total / n
    tolerance = 2e-6 if dtype == "f4" else 1e-14
    assert np.isfinite(out.numpy()).all()
    np.testing.assert_allclose(out.numpy()[:, some] / scale, weights @ x / total, 0, tolerance)


@pytest.mark.parametrize(
    ("form", "d"),
    [(Narrow(3, 2, 2, 2), 3), (Tiled(32, 1), 37), (Tensor(32, 32, 64), 19), (Wide(64), 21)],
    ids=str,
)
def test_each_form_matches_dense_float64(device, form, d):
    for n in (1, 75, 600 if d == 3 else 33):
        check(device, n, d, "f4", form, heads=2, causal=True, normalise=n > 33)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("d", [1, 3, 5, 8, 9, 64, 100, 1024])
def test_the_forms_that_a_gpu_chooses(gpu, d, dtype):
    for n in (31, 301, 15001 if d <= 8 else 1100):
        check(gpu, n, d, dtype, bounded=True, scales=(0, 9))
        check(gpu, n, d, dtype, heads=3, causal=True, normalise=False)
    check(gpu, 301, d, dtype, distance=True, bounded=True, scales=(0.3, 2))
