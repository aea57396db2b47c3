"""Both forms of training, against PyTorch's autograd."""

import numpy as np
import pytest
import safetensors.torch
import torch

from ptxgym.benchmarks.peers.torch_mlp import TorchTrainer
from ptxgym.files import FileError
from ptxgym.nn_ptx import MLP, DivergedError, Trainer, mnist
from ptxgym.ptx_kernels.mlp.fused import FusedLayout
from ptxgym.ptx_kernels.mlp.readable import readable_ptx
from ptxgym.ptx_kernels.mlp.shape import LOSSES
from ptxgym.runtime import open_device
from ptxgym.runtime.toolchain import assemble
from support.digits import made_up
from support.kernels import needs_toolkit


@pytest.fixture(scope="module")
def unchecked(device):
    """For long runs, which the checking mode would slow too much."""
    return open_device(device.location)


def skip_unless_it_fits(device, form, shared_bytes=0):
    if form == "fused" and (device.arch < 80 or device.max_shared < shared_bytes):
        pytest.skip("this card cannot take the fused form")


def pair(device, widths, examples, dtype=torch.float64, form="auto", **settings):
    model = MLP.random(widths, 1, device)
    peer = TorchTrainer(model.state_dict(), examples, dtype=dtype, **settings)
    return Trainer(model, *examples, form=form, **settings), peer


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("form", "widths", "batch", "length"),
    [
        ("two-kernel", (784, 128, 10), 64, 64),
        ("two-kernel", (1100, 7, 130, 33, 41), 19, 19),
        ("two-kernel", (5, 3), 70, 3),
        ("two-kernel", (1, 1, 2), 1, 1),
        pytest.param("fused", (784, 9, 10), 64, 64, marks=pytest.mark.long),
        ("fused", (48, 13, 15), 50, 37),
    ],
)
def test_every_gradient_matches_autograd(device, form, widths, batch, length, loss):
    rng = np.random.default_rng(0)
    examples = mnist.Examples(
        rng.integers(256, size=(90, widths[0]), dtype=np.uint8), rng.integers(widths[-1], size=90)
    )
    ours, peer = pair(
        device, widths, examples, form=form, batch_size=batch, learning_rate=1.0, loss=loss
    )
    before, order = ours.model.state_dict(), rng.permutation(90)[:length]
    np.testing.assert_allclose(ours.run(order), peer.run(order), rtol=1e-5)
    for name, after in ours.model.state_dict().items():
        gradient = peer.state[name].grad.numpy()
        np.testing.assert_allclose(
            before[name] - after, gradient, atol=1e-5 * max(abs(gradient).max(), 0.01), rtol=0
        )


@pytest.mark.long
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("form", ["fused", "two-kernel"])
def test_the_loss_follows_pytorchs_for_100_steps(unchecked, form, loss):
    skip_unless_it_fits(unchecked, form, 135_632)
    examples, rng = made_up(train=1250).train, np.random.default_rng(0)
    ours, peer = pair(unchecked, (784, 128, 10), examples, form=form, learning_rate=0.02, loss=loss)
    orders = [rng.permutation(1250) for _ in range(5)]  # Each has 20 batches, the last one short.
    got, expected = (np.concatenate([side.run(order) for order in orders]) for side in (ours, peer))
    assert len(got) == 100 and expected[-1] < 0.8 * expected[0]
    np.testing.assert_allclose(got, expected, rtol=1e-3)


def test_the_fused_form_has_no_race_from_step_to_step(device):
    examples = made_up(train=200, side=4).train
    ours, peer = pair(device, (16, 5, 10), examples, form="fused")
    np.testing.assert_allclose(ours.run(np.arange(200)), peer.run(np.arange(200)), rtol=1e-5)


def test_the_fused_form_is_chosen_where_it_fits(device):
    examples = made_up(side=4).train
    forms = [
        Trainer(MLP.random(x, 0, device), *examples).form for x in ((16, 8, 10), (16, 8, 8, 10))
    ]
    assert forms == ["fused" if device.is_gpu and device.arch >= 80 else "two-kernel", "two-kernel"]
    with pytest.raises(ValueError, match="needs a batch of at most 64"):
        Trainer(MLP.random((16, 8, 10), 0, device), *examples, form="fused", batch_size=65)


@pytest.mark.parametrize(
    ("form", "layers"), [("fused", (64, 16, 10)), ("two-kernel", (64, 32, 24, 10))]
)
def test_a_network_learns_and_a_seed_repeats_it(unchecked, form, layers):
    skip_unless_it_fits(unchecked, form)

    def weights(seed):
        recipe = mnist.Recipe(layers, epochs=30, seed=seed, form=form)
        model, _, history = mnist.train(made_up(side=8), recipe, device=unchecked)
        assert history[-1].test_accuracy > 0.9
        return model.parameters.numpy().tobytes()

    assert weights(1) == weights(1) != weights(2)


def test_epochs_are_reshuffled_and_both_limits_stop_a_run():
    seen = []

    def follow(**options):
        def run(order):
            seen.append(order)
            return np.zeros(-(-len(order) // 4))

        recipe = mnist.Recipe(batch_size=4, **options)
        return [x.batches for x in mnist.follow(recipe, 250, run, lambda: len(seen) / 100, True)]

    assert follow(epochs=2) == [100, 126]
    first, second = np.concatenate(seen).reshape(2, 250).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(250))
    assert follow(max_batches=230) == [100, 200, 230]
    assert follow(target_accuracy=0.01) == [100]


@pytest.mark.parametrize("form", ["fused", "two-kernel"])
def test_a_loss_that_turns_nan_keeps_the_last_good_weights(unchecked, tmp_path, form):
    skip_unless_it_fits(unchecked, form)
    (tmp_path / "w.npz").write_text("earlier")
    recipe = mnist.Recipe((64, 16, 10), "mse", learning_rate=1e6, batch_size=8, form=form)
    with pytest.raises(DivergedError, match=r"NaN.*learning rate 1e\+06"):
        mnist.train(made_up(side=8), recipe, device=unchecked, out=tmp_path / "w.npz")
    assert (tmp_path / "w.npz").read_text() == "earlier"
    assert np.isfinite(MLP.load(tmp_path / "w.partial.npz", unchecked).parameters.numpy()).all()


def test_ctrl_c_saves_the_weights_so_far(unchecked, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    data, layers = made_up(side=8), (64, 16, 10)
    with pytest.raises(KeyboardInterrupt):
        mnist.train(
            data, mnist.Recipe(layers), device=unchecked, out=tmp_path / "w.npz", on_point=interrupt
        )
    one_epoch = mnist.train(data, mnist.Recipe(layers, epochs=1), device=unchecked).model
    np.testing.assert_equal(
        MLP.load(tmp_path / "w.npz", unchecked).state_dict(), one_epoch.state_dict()
    )


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_pytorch_loads_our_weights_and_agrees(device, tmp_path, suffix):
    path, x = tmp_path / f"w{suffix}", np.random.default_rng(0).standard_normal((7, 20)) * 30
    MLP.random((20, 9, 4), 0, device).save(path)
    net = torch.nn.Sequential()
    for name, layer in {
        "fc1": torch.nn.Linear(20, 9),
        "relu": torch.nn.ReLU(),
        "fc2": torch.nn.Linear(9, 4),
    }.items():
        net.add_module(name, layer)
    saved = safetensors.torch.load_file(path) if suffix != ".npz" else np.load(path)
    net.load_state_dict({name: torch.as_tensor(array) for name, array in saved.items()})
    model = MLP.load(path, device)
    np.testing.assert_allclose(
        model.predict_proba(x), net.double()(torch.tensor(x)).softmax(1).detach(), atol=1e-5
    )
    assert model.predict_proba(x[:0]).shape == (0, 4)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(FileError, match=path.name):
        MLP.load(path, device)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_weights_saved_in_version_1_load(cpu, request, suffix):
    state = MLP.load(
        request.config.rootpath / f"tests/fixtures/weights_v1{suffix}", cpu
    ).state_dict()
    assert {name: x.tolist() for name, x in state.items()} == {
        "fc1.weight": [[1, 2]],
        "fc1.bias": [3],
    }


def test_names_with_a_prefix_load_and_a_missing_one_is_named(cpu):
    state = MLP.random((3, 2, 2), 0, cpu).state_dict()
    np.testing.assert_equal(
        MLP({f"module.{name}": x for name, x in state.items()}, cpu).state_dict(), state
    )
    del state["fc2.bias"]
    with pytest.raises(ValueError, match=r"lack fc2\.bias"):
        MLP(state, cpu)


@needs_toolkit
@pytest.mark.parametrize("softmax", [False, True])
def test_the_kernels_assemble(softmax):
    options = {"name": "k", "softmax": softmax}
    assert assemble(readable_ptx(training=True, **options), 75)
    assert assemble(readable_ptx(training=False, **options), 75)
    assert assemble(FusedLayout(784, 128, 10).ptx(softmax), 80)
