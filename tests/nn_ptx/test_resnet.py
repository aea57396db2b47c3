import json

import numpy as np
import pytest
import torch
from PIL import Image

from ptxgym.benchmarks import resnet_reports
from ptxgym.benchmarks.peers.torch_networks import resnet18
from ptxgym.benchmarks.suites.resnet_devices import SAME_EVERYWHERE
from ptxgym.cli import main
from ptxgym.nn_ptx import ResNet18
from ptxgym.nn_ptx.resnet import class_names, read_photo
from ptxgym.runtime import open_device
from support.cards import AssemblingCard
from support.kernels import needs_toolkit


@pytest.fixture(scope="module")
def state():
    return {name: x.numpy() for name, x in resnet18().state_dict().items()}


@pytest.fixture(scope="module")
def fast(device):
    return device if device.is_gpu else open_device("cpu")


def images(n, side):
    return np.random.default_rng(n).standard_normal((n, 3, side, side + 3), np.float32)


def test_batches_of_any_size_match_pytorch_and_reuse_their_buffers(fast, state):
    network, model = ResNet18(state, fast), resnet18().double()
    for n in (67, 3, 1, 3, 0) if fast.is_gpu else (3, 1, 0):
        x = images(n, 33)
        expected = model(torch.tensor(x).double()).detach().numpy()
        np.testing.assert_allclose(network(x), expected, 0, 1e-5 * abs(expected).max(initial=0))
    prepared = network.prepare((3, 3, 33, 36))
    assert network.prepare((3, 3, 33, 36)) is prepared
    assert len({step.out.array.pointer for step in prepared.steps}) < len(prepared.steps) / 2
    with pytest.raises(ValueError, match=r"\(n, 3, height, width\)"):
        network(x[:, :1])


@pytest.mark.parametrize("precision", ["int8", "fp64", "fp32", "split", "tf32", "fp16"])
def test_every_layer_in_each_precision(fast, state, precision):
    if not fast.is_gpu and precision != "int8":
        pytest.skip("slow on the CPU device")
    network, x = ResNet18(state, fast, precision), images(2, 64 if fast.is_gpu else 20)
    assert [row["right"] for row in resnet_reports.validate(network, state, x)] == [True] * 23
    if precision == "int8":
        report = resnet_reports.quantisation(network, state, x)
        assert report["weight_bytes"] < 0.26 * report["float32_weight_bytes"]
        assert 1e-4 < report["error"] < 0.03
        wrong = state | {"layer3.0.bn2.bias": state["layer3.0.bn2.bias"] + 0.1}
        rows = resnet_reports.validate(network, wrong, x)
        assert next(row["layer"] for row in rows if not row["right"]) == "layer3.0.conv2"


@needs_toolkit
def test_the_comparison_of_devices_loads_the_same_text_on_each(state, monkeypatch):
    texts = []
    for device in (open_device("cpu"), AssemblingCard(90)):
        texts.append(loaded := set())
        monkeypatch.setattr(
            device, "load", lambda x, s=loaded, load=device.load: s.add(x) or load(x)
        )
        ResNet18(state, device, "fp32", SAME_EVERYWHERE).prepare((1, 3, 224, 224))
    assert texts[0] == texts[1] != set()


def test_grey_transparent_and_turned_photos_read_like_plain_ones(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 60), dtype=np.uint8)
    pixels[:9] = 255
    alpha, turned = np.where(np.arange(40)[:, None] < 9, 0 * pixels, 255), Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.dstack([pixels] * 3)).save(tmp_path / "plain.png")
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(np.dstack([pixels & alpha] * 3 + [alpha])).save(tmp_path / "clear.png")
    for name in ("turned.png", "clear.png"):
        np.testing.assert_array_equal(
            read_photo(tmp_path / name), read_photo(tmp_path / "plain.png")
        )
    assert read_photo(tmp_path / "plain.png")[:, 0, 0] == pytest.approx(
        [2.249, 2.429, 2.64], abs=1e-3
    )
    assert (class_names(1000)[207], class_names(3)[2]) == ("golden retriever", "class 2")


def test_the_command_reads_torchvisions_file(state, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).save("photo.jpg")
    tensors = {name: torch.tensor(x) for name, x in state.items()}
    torch.save(tensors, "resnet18.pth", _use_new_zipfile_serialization=False)
    line = ["resnet", "photo.jpg", "--weights", "resnet18.pth", "--device", "cpu", "--json"]
    if torch.__version__ >= "2.14" and main(line):  # Newer releases refuse the old format.
        assert "before PyTorch 1.6" in capsys.readouterr().err
        torch.save(tensors, "resnet18.pth")
    capsys.readouterr()
    assert main([*line, "--validate"]) == 0
    fields = json.loads(capsys.readouterr().out)
    expected = resnet18()(torch.tensor(read_photo("photo.jpg"))[None])[0].topk(5).indices
    assert [x["name"] for x in fields["predictions"][0]["top"]] == [
        class_names(1000)[i] for i in expected
    ]
    del tensors["layer4.1.bn2.bias"]
    torch.save(tensors, "resnet18.pth")
    assert main(line) == 2 and "lack layer4.1.bn2.bias" in capsys.readouterr().err
