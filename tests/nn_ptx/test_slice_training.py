import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ptxgym.benchmarks.peers import torch_slices
from ptxgym.cli import main
from ptxgym.files import FileError
from ptxgym.nn_ptx import slices
from ptxgym.nn_ptx.slices.predictions import Predictions

TINY = slices.Config(volumes=12, slices=2, epochs=2, batch_size=4, heads=2, dim=5, patch=8)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(capsys, line, status=0):
    assert main(["slices", *line.split(), "--json"]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_it_learns_classes_and_boxes_and_draws_them(device, capsys):
    Path("c.yaml").write_text("lr: 1e-2\nepochs: 1\n")
    assert command(capsys, f"train c.yaml --device {device.location}")["synthetic"]
    found = command(capsys, f"infer runs/slices --device {device.location}")
    assert found["accuracy"] >= 0.9 and found["mean_iou"] >= 0.6
    written = json.loads(Path("slices.json").read_text())
    assert np.shape(written["boxes"]) == (*np.shape(written["scores"]), 4) == (200, 8, 4)
    assert Image.open("slices.png").format == "PNG"
    assert "--resume" in command(capsys, "train c.yaml", 2)["error"]


def losses_of(config, **options):
    losses = []
    history = slices.train(config, on_step=lambda *step: losses.append(step[2]), **options)
    return losses, history


def test_it_follows_its_plain_twin(device):
    config = dataclasses.replace(TINY, epochs=8, device=device.location)
    twin = losses_of(dataclasses.replace(config, out="twin"), pool=torch_slices.pool_slices)[0]
    np.testing.assert_allclose(losses_of(config)[0], twin, rtol=1e-4)


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_run_resumes_exactly_after_ctrl_c(stop):
    config = dataclasses.replace(TINY, device="cpu")
    losses, history = losses_of(dataclasses.replace(config, out="whole"))

    def interrupt(done, *_):
        if done == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        slices.train(config, on_step=interrupt)
    with pytest.raises(ValueError, match=r"lr was 0\.01"):
        slices.train(dataclasses.replace(config, lr=1.0), resume=True)
    assert losses_of(config, resume=True) == (losses[stop:], history)


def test_a_users_volumes_of_any_size(capsys):
    data = slices.generate(5, 3)
    pixels = (100 * data.volumes[..., :21] + 90).astype(np.uint8)
    Path("in").mkdir()
    np.savez("in/mine.npz", volumes=pixels, labels=data.labels % 2, boxes=data.boxes)
    np.save("one.npy", pixels[0])
    Path("in/c.yaml").write_text("data: mine.npz\nepochs: 1\nheads: 1\ndevice: cpu\n")
    assert not command(capsys, "train in/c.yaml")["synthetic"]
    assert "accuracy" not in command(capsys, "infer in/c.yaml one.npy --device cpu")
    assert np.shape(json.loads(Path("slices.json").read_text())["classes"]) == (1, 3)
    np.savez("in/mine.npz", volumes=pixels, labels=data.labels, boxes=32 * data.boxes)
    assert "from 0 to 1; see volume 0" in command(capsys, "train in/c.yaml --resume", 2)["error"]


def test_generated_boxes_hold_their_objects_and_iou_is_right():
    data = slices.generate(40)
    corners = (32 * data.boxes).astype(int)
    assert set((corners[..., 2:] - corners[..., :2]).ravel()) == set(range(6, 21))
    for image, (left, top, right, bottom) in zip(data.volumes[:, 0], corners[:, 0], strict=True):
        inside = image[top:bottom, left:right]
        assert inside.mean(0).min() > 0.2 and abs(image.sum() - inside.sum()) < 13
    truth = slices.Volumes(None, None, np.array([1, 2]), np.array([[0, 0, 0.5, 0.5]] * 2))
    found = Predictions(np.array([1, 1]), None, np.array([[0.25, 0, 0.75, 0.5], [0.6, 0.6, 1, 1]]))
    assert slices.score(found, truth) == {"accuracy": 0.5, "mean_iou": pytest.approx(1 / 6)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epohcs: 3", "line 1: unknown key 'epohcs'; did you mean 'epochs'"),
        ("seed: 1\nlearning_rate: 1", "line 2: .* did you mean 'lr'"),
        ("lr: fast", "lr must be a number"),
        ("lr: nan", "positive number"),
        ("epochs: 1.5", "whole number"),
        ("lr: 1\nlr: 2", "twice"),
        ("lr: [1]", "single value"),
        ("- lr", "key: value"),
        ("lr: 'a", "not valid YAML"),
    ],
)
def test_bad_settings(text, cause):
    Path("c.yaml").write_text(text)
    with pytest.raises(FileError, match=cause):
        slices.Config.read("c.yaml")


def test_numbers_in_yaml_and_a_checkpoint_of_version_1():
    Path("c.yaml").write_text("\ufefflr: 1e-3\r\nseed: 010 # ten\r\ndata: null\r\nout: 2026\r\n")
    assert slices.Config.read("c.yaml") == slices.Config(lr=0.001, seed=10, out="2026")
    model = slices.load_detector(Path(__file__).parents[1] / "fixtures" / "slices_v1.npz", "cpu")
    assert slices.predict(model, slices.generate(1, 2)).boxes.shape == (1, 2, 4)
