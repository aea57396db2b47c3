import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptxgym import attention_sim
from ptxgym.attention_sim import measure, simulate
from ptxgym.attention_sim.phases import uniform_starts
from ptxgym.runtime import open_device
from support.cards import AssemblingCard
from support.kernels import needs_toolkit


@pytest.fixture(scope="module")
def fast(device):
    """Long runs leave out the race checker."""
    return device if device.is_gpu else open_device("cpu")


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def start(*shape, seed=0):
    return unit(np.random.default_rng(seed).standard_normal(shape))


def dense_field(x, model, beta, heads):
    pull = 0
    for q, k, v in heads:
        scores = np.reshape(beta, (*np.shape(beta), 1, 1)) * (x @ q.T) @ (x @ k.T).mT
        weights = np.exp(scores if model == "usa" else scores - scores.max(-1, keepdims=True))
        weights = np.tril(weights) if model == "causal" else weights
        total = x.shape[-2] if model == "usa" else weights.sum(-1, keepdims=True)
        pull = pull + weights @ (x @ v.T) / total
    return pull - (pull * x).sum(-1, keepdims=True) * x


def dense(x, model, beta, dts, integrator, heads=None):
    def field(x):
        return dense_field(unit(x), model, beta, heads or [[np.eye(x.shape[-1])] * 3])

    for dt in dts:
        slope = k1 = field(x)
        if integrator == "rk4":
            k2 = field(x + dt / 2 * k1)
            k3 = field(x + dt / 2 * k2)
            slope = (k1 + 2 * k2 + 2 * k3 + field(x + dt * k3)) / 6
        x = unit(x + dt * slope)
    return x


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("model", "n", "beta", "t", "expected"),
    [
        ("sa", 4, 0, 1, 0.614979459),
        pytest.param("sa", 32, 1, 2, 0.589772823, marks=pytest.mark.long),
        ("usa", 4, 1, 1, 0.832087876),
        ("causal", 2, 0, 0.7, math.tanh(0.35)),
        ("causal", 2, 0, 3, math.tanh(1.5)),
    ],
)
def test_orthonormal_starts_keep_the_known_inner_product(fast, dtype, model, n, beta, t, expected):
    final = simulate(np.eye(n, dtype=dtype), model, beta, t, 0.01, "rk4", fast).final
    assert final.dtype == dtype
    tolerance = 1e-5 if dtype == "f4" else 1e-8
    np.testing.assert_allclose(final @ final.T, np.where(np.eye(n), 1, expected), 0, tolerance)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.integers(1, 70),
    st.sampled_from([4, 9, 45]),
    st.sampled_from(["sa", "usa"]),
    st.sampled_from(["euler", "rk4"]),
    st.sampled_from([("f4", 2e-6), ("f8", 1e-14)]),
)
def test_random_starts_follow_dense_numpy(device, n, d, model, integrator, precision):
    x, beta = start(2, n, d), np.array([0.5, 2.5])
    run = simulate(x, model, beta, 0.25, 0.1, integrator, device, dtype=np.dtype(precision[0]))
    np.testing.assert_allclose(run.times, [0, 0.1, 0.2, 0.25])
    expected = dense(x, model, beta, [0.1, 0.1, 0.05], integrator)
    np.testing.assert_allclose(run.final, expected, 0, precision[1])


def test_1024_dimensions(fast):
    x = start(5, 1024)
    final = simulate(x.astype("f4"), beta=2, t_end=0.2, dt=0.1, device=fast).final
    np.testing.assert_allclose(final, dense(x, "sa", 2, [0.1] * 2, "rk4"), 0, 1e-6)


@pytest.mark.parametrize("model", ["sa", "usa", "causal"])
def test_heads_with_their_own_matrices(device, model):
    rng, x = np.random.default_rng(1), start(2, 37, 3)
    q, k, v = (rng.standard_normal(shape) for shape in ((2, 2, 3), (2, 3), (2, 3, 3)))
    run = simulate(x, model, -0.7, 0.02, device=device, Q=q, K=k, V=v)
    expected = dense(x, model, -0.7, [0.01] * 2, "rk4", [(q[0], k, v[0]), (q[1], k, v[1])])
    np.testing.assert_allclose(run.final, expected, 0, 1e-13)


@pytest.mark.parametrize(("d", "dtype", "tolerance"), [(3, "f4", 3e-4), (11, "f8", 1e-11)])
def test_gaussian_applies_its_map_far_from_the_origin_too(device, d, dtype, tolerance):
    x = (1000 + 2 * np.random.default_rng(0).standard_normal((20, d))).astype(dtype)
    for options, width, steps in (({}, 4, 10), ({"width": 9, "steps": 1}, 9, 1)):
        expected = x.astype(float)
        for _ in range(steps):
            weights = np.exp(-((expected[:, None] - expected) ** 2).sum(-1) / width)
            expected = weights @ expected / weights.sum(1, keepdims=True)
        found = simulate(x, "gaussian", device=device, **options).final
        np.testing.assert_allclose(found, expected, 0, tolerance * steps)


@pytest.mark.parametrize(("integrator", "order"), [("euler", 1), ("rk4", 4)])
def test_the_order_of_each_integrator(fast, integrator, order):
    x = start(9, 4)
    exact = dense(x, "sa", 2, [0.002] * 500, "rk4")
    errors = [
        abs(simulate(x, "sa", 2, 1, dt, integrator, fast).final - exact).max()
        for dt in (0.05, 0.025)
    ]
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("model", ["sa", "usa"])
def test_the_energy_never_falls(fast, model):
    run = simulate(start(3, 20, 4), model, [0, 1, 3], 1, 0.01, device=fast)
    energy = measure(run, device=fast).energy
    assert energy.shape == (101, 3) and (np.diff(energy, axis=0) > 0).all()


@pytest.mark.parametrize("d", [4, 9])
def test_beta_1000_stays_right(fast, d):
    x = unit(start(1, d) + 0.03 * start(40, d))
    x[:9] = start(9, d, seed=1)
    final = simulate(x.astype("f4"), beta=1000, t_end=0.05, device=fast).final
    np.testing.assert_allclose(final, dense(x, "sa", 1000, [0.01] * 5, "rk4"), 0, 2e-6)


def test_noise_is_a_seeded_brownian_motion(fast):
    pole = np.tile(np.float32([1, 0, 0, 0]), (4000, 1, 1))
    runs = [simulate(pole, t_end=0.5, device=fast, noise=0.8, seed=x, frames=2) for x in (1, 1, 2)]
    assert np.array_equal(runs[0].final, runs[1].final) and (runs[0].final != runs[2].final).any()
    # On the sphere in d dimensions the mean decays as exp(-(d - 1) noise² t / 2).
    mean = [math.exp(-1.5 * 0.64 * 0.5), 0, 0, 0]
    np.testing.assert_allclose(runs[0].final.mean((0, 1)), mean, atol=0.02)
    flat = simulate(pole[..., 1:], "gaussian", device=fast, steps=4, noise=0.5).final
    assert [flat.mean(), flat.var(), (flat**4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.08)


@pytest.mark.parametrize("model", ["sa", "gaussian"])
def test_measures_match_dense_numpy(device, model):
    angles = np.random.default_rng(0).permutation(np.r_[0:1.6:0.04, 2, 3, 3.01, 4])
    x = np.stack([np.cos(angles), np.sin(angles), 0 * angles, 0 * angles], 1)
    flat = model == "gaussian"
    run = simulate(x, model, 3, 0, device=device)
    found = measure(run, 0.045 if flat else None, device)
    scores = 2 - 2 * x @ x.T if flat else x @ x.T
    others = scores[~np.eye(len(x), dtype=bool)]
    energy = np.exp(-scores / 4).mean() / 2 if flat else np.exp(3 * scores).mean() / 6
    assert found.clusters.tolist() == [4]  # The chain of 40 is one.
    expected = [energy, 2 * 40 / len(others), others.min(), others.mean(), others.max()]
    np.testing.assert_allclose(np.ravel([found.energy, *found[3:7]]), expected)
    np.testing.assert_allclose(found.pairs[0], scores[np.triu_indices(16, 1)], atol=1e-15)


def test_the_phase_boundary_in_high_dimensions_is_the_orthonormal_curve(fast):
    assert attention_sim.orthonormal_time(np.array(1), 32, 0.589772823) == pytest.approx(
        2, abs=1e-7
    )
    diagram = attention_sim.phase_diagram([10**6], starts=1, betas=3, t_end=10, device=fast)
    curve = attention_sim.orthonormal_time(diagram.betas, 32, 0.999)[:, None]
    clear = abs(diagram.times - curve) > 0.1
    np.testing.assert_array_equal(diagram.shares[0][clear], (diagram.times > curve)[clear])
    assert diagram.shares[0, :, -1].tolist() == [1, 1, 0]


def test_starts_in_fewer_coordinates_have_the_inner_products_of_uniform_ones():
    x = uniform_starts(4000, 4, 10, seed=0)
    scores = (x @ x.mT)[:, *np.triu_indices(4, 1)]
    np.testing.assert_allclose((scores**2).mean(0), 1 / 10, rtol=0.08)
    np.testing.assert_allclose((scores**4).mean(0), 3 / 120, rtol=0.15)


def test_a_million_particles_in_one_cluster_on_a_gpu(gpu):
    x = unit(start(1, 3) + 0.01 * start(1_000_003, 3)).astype("f4")
    final = simulate(x, beta=0, dt=0.5, steps=1, integrator="euler", device=gpu).final
    mean = x.mean(0, dtype=float)
    np.testing.assert_allclose(final, unit(x + 0.5 * (mean - (x @ mean)[:, None] * x)), 0, 2e-6)


@needs_toolkit
@pytest.mark.parametrize(("arch", "wide"), [(75, "tiled"), (120, "tensor")])
def test_the_kernels_assemble_for_other_cards(arch, wide):
    card = AssemblingCard(arch)
    for n, d in ((30000, 3), (300, 64)):
        simulate(start(n, d).astype("f4"), steps=1, device=card, noise=1)
    assert {"attention_narrow", f"attention_{wide}", "advance", "noise"} <= set(card.launched)


GOOD = start(3, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x0": np.where(np.eye(3), np.nan, 1)}, r"NaN at index \(0, 0\)"),
        ({"x0": [[1, np.inf]]}, "infinite"),
        ({"x0": [[[1, 1], [0, 0]]]}, "row 1 of system 0 .* zero vector"),
        ({"x0": [1, 2]}, "shape"),
        ({"x0": np.ones((0, 3))}, "n must be"),
        ({"x0": np.ones((2, 1025))}, "1,024"),
        ({"x0": [["a"]]}, "real numbers"),
        ({"dt": 0}, "dt must be a positive"),
        ({"dt": -0.1}, "dt must be a positive"),
        ({"dt": math.nan}, "dt must be a positive"),
        ({"dt": 1e-300}, "steps, over the limit"),
        ({"t_end": -1}, "t_end"),
        ({"beta": math.nan}, "beta has NaN"),
        ({"beta": [1, 2]}, "1 system"),
        ({"beta": 1000, "model": "usa"}, "would overflow"),
        ({"model": "ssa"}, "unknown model"),
        ({"integrator": "rk5"}, "unknown integrator"),
        ({"Q": np.eye(3)}, r"must be \[rank, 4\]"),
        ({"Q": np.ones((2, 4, 4)), "V": np.ones((3, 4, 4))}, "number of heads"),
        ({"t_end": 1e5, "frames": 10**7}, "too large to keep"),
        ({"dtype": "float16"}, "float32 or float64"),
    ],
)
def test_bad_input_is_refused_before_the_run(cpu, options, cause):
    with pytest.raises(ValueError, match=cause):
        simulate(**{"x0": GOOD, **options}, device=cpu, on_step=pytest.fail)


def test_tiny_and_huge_starts_are_only_directions(fast):
    scaled = (GOOD * [[1e-30], [1e30], [1]]).astype("f4")
    np.testing.assert_allclose(simulate(scaled, t_end=0, device=fast).final, GOOD, atol=2e-7)


def test_an_overflow_stops_the_run_and_stiff_steps_warn(fast):
    with pytest.raises(attention_sim.StoppedError, match="overflowed") as stopped:
        simulate(start(5, 3), "usa", 1000, device=fast, Q=np.eye(3))
    assert stopped.value.run.times.tolist() == [0]
    with pytest.warns(RuntimeWarning, match="unstable"):
        simulate(GOOD, "usa", 9, 0.01, device=fast)
