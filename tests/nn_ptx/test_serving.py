"""An exported model, run without PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

from ptxgym import nn_ptx
from ptxgym.compiler import Target
from ptxgym.files import FileError
from ptxgym.runtime import DeviceError, open_device
from support.layers import Calls

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model_v1.ptxgym"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(11, 8), nn.Linear(8, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, *, scale, weights):
        self.calls += 1
        x = self.out(self.table(tokens)) * weights[..., None] * scale
        return {"shares": x.softmax(1).mT, "more": (x.argmax(2), self.calls * 1)}


def exported(folder, model, *inputs, **options):
    nn_ptx.export(model, inputs, path := folder / "model.ptxgym", agent="rule", **options)
    return path


@pytest.fixture(scope="module")
def tagger(device, tmp_path_factory):
    torch.manual_seed(0)
    model, place = Tagger(), device.location
    kwargs = {"scale": 2, "weights": randn(2, 5).to(place)}
    axes = {0: Dim("batch", min=1, max=3), 1: Dim("length", min=2, max=40)}
    shapes = {"tokens": axes, "scale": None, "weights": axes}
    tokens = torch.randint(11, (2, 5)).to(place)
    folder = tmp_path_factory.mktemp("tagger")
    path = exported(folder, model.to(place), tokens, kwargs=kwargs, dynamic_shapes=shapes)
    return model.cpu(), path


def test_it_is_right_at_any_size_and_keeps_its_state(tagger, device):
    model, path = tagger
    run = nn_ptx.load(path, device)
    for count, shape in enumerate([(2, 5), (1, 40), (3, 2), (3, 33), (3, 33), (3, 32)], 1):
        tokens, weights = torch.randint(11, shape), randn(shape[::-1]).T
        results = run(tokens.numpy(), weights=weights.numpy(), scale=2)
        expected = model(tokens, scale=2, weights=weights)
        np.testing.assert_allclose(results["shares"], expected["shares"].detach(), 1e-5, 1e-6)
        assert (results["more"][0] == expected["more"][0].numpy()).all()
        assert type(results["shares"]) is np.ndarray and results["more"][1] == count


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": np.zeros((2, 5), np.int32)}, "argument 0 must be int64, not int32"),
        ({"tokens": np.zeros(5, np.int64)}, r"argument 0 has the shape \[5\], and needs 2 axes"),
        ({"tokens": "five"}, "argument 0 must be an array"),
        ({"weights": np.zeros((2, 6), np.float32)}, r"has the shape \[2, [56]\], not \[2, [56]\]"),
        (
            {"tokens": np.zeros((4, 5), np.int64), "weights": np.zeros((4, 5), np.float32)},
            "axis 0 of .* is 4 long, and was exported for 1 to 3",
        ),
        ({"scale": 3}, "scale must be 2"),
        ({"mask": None}, "it takes argument 0, scale, weights, not"),
    ],
)
def test_a_wrong_argument_is_named(tagger, device, change, cause):
    given = {"tokens": np.zeros((2, 5), np.int64), "weights": np.zeros((2, 5), np.float32)}
    given |= {"scale": 2} | change
    with pytest.raises((TypeError, ValueError), match=cause):
        nn_ptx.load(tagger[1], device)(given.pop("tokens"), **given)


def test_bfloat16_stays_on_the_device_or_comes_as_float32(device, tmp_path):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh()).to(device.location, torch.bfloat16)
    model, x = model.to(memory_format=torch.channels_last), randn(2, 8, 6, 6).to(model[0].weight)
    run = nn_ptx.load(exported(tmp_path, model, x), device)
    first, second = (torch.from_dlpack(run(y)) for y in (x, -x))
    torch.testing.assert_close((first, second), (model(x), model(-x)), atol=0.02, rtol=0)
    assert np.array_equal(run(x.float().cpu().numpy()), first.float().cpu().numpy())


def test_the_stored_version_runs_in_a_process_without_pytorch():
    """It is an `nn.Linear(3, 2)` of ones with a ReLU, for 1 to 8 rows."""
    program = f"""
import sys, numpy as np
from ptxgym import nn_ptx
x = np.array([[1, 2, 3], [-9, 0, 0], [0, 0, 0]], np.float32)
print(nn_ptx.load({str(FIXTURE)!r}, "cpu")(x).tolist(), "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "[[7.0, 7.0], [0.0, 0.0], [1.0, 1.0]] False\n"


@pytest.mark.parametrize("damage", ["cut", "flipped", "other"])
def test_a_damaged_file_is_named(tmp_path, damage):
    data = bytearray(FIXTURE.read_bytes())
    data[data.index(b".entry")] ^= 1
    whole = {"cut": FIXTURE.read_bytes()[:-99], "flipped": data, "other": b"weights"}[damage]
    (path := tmp_path / "model.ptxgym").write_bytes(whole)
    with pytest.raises(FileError, match=r"model\.ptxgym is truncated, damaged"):
        nn_ptx.load(path, "cpu")


def test_kernels_for_a_gpu_run_on_the_cpu_device_and_a_card_that_is_too_old_is_named(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("ptxgym.nn_ptx.backend.programs.target_of", lambda _: Target())
    model, x, old = nn.Linear(64, 40), randn(1, 64), open_device("cpu")
    path = exported(tmp_path, model, x)
    assert b"griddepcontrol" in path.read_bytes()
    np.testing.assert_allclose(nn_ptx.load(path, "cpu")(x.numpy()), model(x).detach(), 1e-5, 1e-6)
    old.arch = 80
    with pytest.raises(DeviceError, match="needs sm_90"):
        nn_ptx.load(path, old)


@pytest.mark.parametrize(
    ("function", "shapes", "cause"),
    [
        (torch.linalg.det, None, "det.* cannot run in PTX"),
        (torch.nonzero, None, "nonzero cannot run in PTX"),
        (torch.Tensor.abs_, None, "writes to one of its inputs"),
        (torch.sin, [{0: Dim("rows")}], "axis 0 of input 0 needs a largest size"),
    ],
)
def test_what_cannot_be_exported_leaves_no_file(tmp_path, function, shapes, cause):
    with pytest.raises((NotImplementedError, ValueError), match=cause):
        exported(tmp_path, Calls(function), randn(3, 3), dynamic_shapes=shapes)
    assert not list(tmp_path.iterdir())
