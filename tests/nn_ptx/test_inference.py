import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from ptxgym.cli import main
from ptxgym.files import FileError
from ptxgym.nn_ptx import MLP
from ptxgym.ptx_kernels.launching import Launches
from ptxgym.ptx_kernels.mlp.whole import Plan, add_whole
from support.cards import AssemblingCard
from support.digits import made_up, write_idx
from support.kernels import needs_toolkit, poisoned

FIXTURES = Path(__file__).parents[1] / "fixtures"


def samples(n, width):
    return np.random.default_rng(n).standard_normal((n, width), np.float32)


def in_float64(model, x):
    x, arrays = (
        torch.tensor(x).double(),
        [torch.tensor(w).double() for w in model.state_dict().values()],
    )
    for index in range(0, len(arrays), 2):
        x = torch.nn.functional.linear(x.relu() if index else x, *arrays[index : index + 2])
    return x.softmax(1).numpy()


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-6), ("fp16", 3e-3)])
def test_probabilities_match_pytorch(device, precision, tolerance):
    model = MLP(MLP.random((21, 33, 9, 7), 0, device, "he").state_dict(), device, precision)
    for n, shift in ((37, 0), (37, 1), (1, 0), (0, 0)):
        x = samples(n, 21) + shift
        np.testing.assert_allclose(model.predict_proba(x), in_float64(model, x), 0, tolerance)
    x = samples(37, 21)
    before = model.predict_proba(x)
    model.parameters.write(-model.parameters.numpy())
    np.testing.assert_allclose(model.predict_proba(x), in_float64(model, x), 0, tolerance)
    assert abs(model.predict_proba(device.to_device(x)) - before).max() > 0.1


def test_the_whole_network_in_one_launch(device):
    model, x = MLP.random((36, 70, 19), 0, device, "he"), samples(11, 36)
    launches, out = Launches(), poisoned(device, (11, 19))
    add_whole(launches, Plan(model.shape, 1, 8, 2), model.parameters, device.to_device(x), out)
    launches()
    np.testing.assert_allclose(out.numpy(), in_float64(model, x), 0, 1e-6)


@pytest.mark.parametrize(
    "widths", [(784, 256, 128, 10), (5, 3), (33, 700, 17, 40, 40, 37), (64, 4000, 300)], ids=str
)
def test_every_plan_on_a_gpu(gpu, widths):
    model = MLP.random(widths, 0, gpu, "he")
    for n in (1, 13, 150, 301, 1025, 2001, 20001):
        x = samples(n, widths[0])
        launches = model.inference(x)
        launches.out.write(np.nan)
        for _ in range(3):
            launches()
        np.testing.assert_allclose(launches.out.numpy(), in_float64(model, x), 0, 2e-6)


@needs_toolkit
@pytest.mark.parametrize(("arch", "launches"), [(75, 4), (80, 1), (90, 1)])
def test_a_small_batch_is_one_launch_where_there_are_tensor_cores(arch, launches):
    card = AssemblingCard(arch)
    MLP.random((200, 64, 32, 10), device=card).predict_proba(samples(3, 200))
    assert len(card.launched) == launches


WIDTHS = (5, *[4] * 10, 3)
NAMINGS = {
    "fc": lambda i, part: f"module.fc{i + 1}.{part}",
    "sequential": lambda i, part: f"{2 * i}.{part}",
    "list": lambda i, part: f"_orig_mod.layers.{i}.{part}",
    "short": lambda i, part: f"{part[0]}{i + 1}",
    "transposed": lambda i, part: f"{part[0].upper()}{i}",
    "words": lambda i, part: f"{'stem' if i == 0 else 'head' if i == 10 else f'body.{i}'}.{part}",
}


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pth", ".ckpt"])
@pytest.mark.parametrize("naming", NAMINGS)
def test_weights_load_under_the_names_that_people_use(cpu, tmp_path, naming, suffix):
    model, state, path = MLP.random(WIDTHS, device=cpu), {}, tmp_path / f"weights{suffix}"
    for index, x in enumerate(model.state_dict().values()):
        x = x.T.copy() if naming == "transposed" else x
        state[NAMINGS[naming](index // 2, ("weight", "bias")[index % 2])] = torch.tensor(x)
    state = dict(sorted(state.items()))
    if suffix == ".npz":
        np.savez(path, **state)
    elif suffix == ".safetensors":
        safetensors.torch.save_file(state, path)
    else:
        torch.save(state if suffix == ".pth" else {"epoch": 3, "state_dict": state}, path)
    np.testing.assert_array_equal(MLP.load(path, cpu).parameters, model.parameters.numpy())


def test_bfloat16_weights_and_a_state_dict_of_version_1(cpu, tmp_path):
    state = torch.nn.Linear(3, 2).bfloat16().state_dict()
    safetensors.torch.save_file(state, tmp_path / "a.safetensors")
    found = MLP.load(tmp_path / "a.safetensors", cpu).state_dict()["fc1.weight"]
    np.testing.assert_array_equal(found, state["weight"].float())
    assert MLP.load(FIXTURES / "weights_v1.pth", cpu).shape.widths == (3, 2, 2)


def layer(name, outputs, inputs):
    return {f"{name}.weight": np.ones((outputs, inputs)), f"{name}.bias": np.ones(outputs)}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (
            layer("fc1", 3, 5) | layer("fc2", 2, 4),
            "fc1.weight gives 3 values, and fc2.weight takes 4",
        ),
        (layer("fc1", 3, 3) | layer("fc3", 2, 3), "lack fc2.weight"),
        (layer("fc2", 3, 3), "lack fc1.weight"),
        ({"0.weight": np.ones((2, 2))}, "lack 0.bias"),
        ({"b1": np.ones(2)}, "lack w1"),
        (layer("0", 2, 2) | {"1.running_mean": np.ones(2)}, "unknown key '1.running_mean'"),
        ({"w1": np.ones((2, 2)), "b1": np.ones(2)}, "w1 is square"),
        ({"fc1.weight": np.ones((2, 3)), "fc1.bias": np.ones(3)}, "do not chain"),
        (layer("left", 2, 2) | layer("right", 2, 2), "tell the order"),
        (layer("fc1", 2, 2) | layer("module.fc1", 2, 2), "same array"),
        ({}, "empty"),
    ],
)
def test_weights_that_make_no_network(cpu, tmp_path, state, cause):
    np.savez(tmp_path / "a.npz", **state)
    with pytest.raises(FileError, match=rf"a\.npz: .*{cause}"):
        MLP.load(tmp_path / "a.npz", cpu)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pth"])
def test_damaged_files(cpu, tmp_path, suffix):
    MLP.random((9, 9), device=cpu).save(path := tmp_path / f"a{suffix}")
    whole = path.read_bytes()
    for data in (b"", whole[:5], whole[: len(whole) // 2], whole[:-9], b"<html>"):
        path.write_bytes(data)
        with pytest.raises(FileError, match=path.name):
            MLP.load(path, cpu)


def test_a_pickled_model_is_not_unpickled(cpu, tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pth")
    with pytest.raises(FileError, match="state_dict"):
        MLP.load(tmp_path / "a.pth", cpu)


def test_train_in_pytorch_and_infer_in_ptx(tmp_path, monkeypatch, capsys):
    def mnist(line, status=0):
        assert main(["mnist", *line.split(), "--device", "cpu", "--json"]) == status
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    folder = write_idx(tmp_path / "digits", data := made_up())
    trained = mnist(
        "train --backend torch --data digits --layers 784,16,12,10 --epochs 4 --out a.pth"
    )
    assert list(torch.load("a.pth", weights_only=True))[-1] == "fc3.bias"
    for path in folder.glob("train*"):
        path.unlink()
    found = mnist("infer --weights a.pth --data digits")
    assert found["test_accuracy"] == trained["test_accuracy"] > 0.3
    assert np.sum(found["confusion"], 1).tolist() == np.bincount(data.test.labels).tolist()
    assert Image.open("confusion.png").format == "PNG"

    pixels = data.test.images[0].reshape(28, 28)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save("turned.png", exif=turned)
    Image.fromarray(pixels.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(np.dstack([0 * pixels + 255] * 3 + [pixels])).save("clear.png")
    images = mnist(
        "infer turned.png deep.png clear.png --weights a.pth --no-invert --mean 0.1 --std 0.5"
    )
    expected = in_float64(MLP.load("a.pth", "cpu"), (pixels.reshape(1, -1) / 255 - 0.1) / 0.5)
    for prediction in images["predictions"]:
        np.testing.assert_allclose(prediction["probabilities"], expected[0], atol=1e-5)
    Image.new("RGB", (90, 70), "white").save("paper.jpg")
    assert mnist("infer paper.jpg --weights a.pth")["predictions"][0]["inverted"]
    assert "not an image" in mnist("infer a.pth --weights a.pth", 2)["error"]
    assert "std" in mnist("infer paper.jpg --weights a.pth --std 0", 2)["error"]
