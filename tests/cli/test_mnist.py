import json
import signal

import pytest

from ptxgym.benchmarks import run_suite
from ptxgym.benchmarks.suites import mlp_train
from ptxgym.cli import main
from ptxgym.cli import mnist as command
from ptxgym.nn_ptx import MLP
from support.digits import made_up, write_idx


@pytest.fixture
def mnist(capsys, tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    write_idx(tmp_path / "digits", made_up(side=8))
    common = f"--data digits --layers 64,16,10 --device {device.location}".split()

    def run(command):
        action, *options = command.split()
        return main(["mnist", action, *common, *options]), *capsys.readouterr()

    return run


def test_train_reports_its_accuracy_and_saves(mnist):
    status, out, _ = mnist("train --epochs 40 --out w.safetensors --json")
    test = made_up(side=8).test
    accuracy = (
        MLP.load("w.safetensors", "cpu").predict_proba(test.images / 255).argmax(1) == test.labels
    ).mean()
    assert (status, json.loads(out)["test_accuracy"]) == (0, accuracy)
    assert accuracy > 0.9


def test_sigterm_saves_as_ctrl_c_does(mnist, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(command, "_show", lambda *_: signal.raise_signal(signal.SIGTERM))
    status, _, errors = mnist("train --out w.npz")
    assert status == 130 and "w.npz" in errors and MLP.load("w.npz", "cpu")
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.parametrize(
    "line",
    [
        "mnist train --data missing --out {}/w.npz",
        "mnist compare --data missing --out {}/race.png",
        "train abs --out {}/run",
        "train matmul --out {}/run",
        "sweep --tasks abs --out {}/sweep",
        "pretrain --out {}/policy.npz",
        "calibrate --out {}/costs.json",
        "bench gemm --out {}/gemm.json",
        "simulate --out {}/run.npz",
    ],
)
@pytest.mark.parametrize("place", ["/proc", "file", "link"])
def test_an_output_that_cannot_be_written_is_refused_first(
    tmp_path, monkeypatch, capsys, line, place
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("nowhere")
    if place == "/proc" and not (tmp_path / place).is_dir():
        pytest.skip("needs a folder that not even root can write to")
    assert main(line.format(place).split()) == 2
    assert "cannot be written" in capsys.readouterr().err


def test_equal_settings_give_equal_batch_counts_and_the_default_loss_is_slower(mnist, tmp_path):
    status, out, _ = mnist(
        "compare --lr 0.02 --epochs 999 --target-accuracy 0.6 --default-mse --json"
    )
    ours, equal, default = (
        x["milestones"]["0.6"]["batches"] for x in json.loads(out)["trainers"].values()
    )
    assert (status, ours) == (0, equal)
    assert default > 2 * equal
    assert (tmp_path / "mnist-race.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --layers 64,16,5", "is out of range: the last layer has classes 0 to 4"),
        ("train --layers 784,10", "rows of 784"),
        ("train --layers 64", "2 to 256"),
        ("train --lr 0", "learning rate"),
        ("train --epochs 0", "epochs"),
        ("train --target-accuracy 97", "0.97"),
        ("train --out w.h5", ".npz or .safetensors"),
        ("train --data nowhere", "does not exist"),
        (
            "train --loss mse --lr 1e9 --out w.npz",
            "last good weights, after 0 batches, are in w.npz",
        ),
        ("compare --loss cross-entropy --default-mse", "mse"),
    ],
)
def test_bad_input_gives_one_line_and_exit_2(mnist, command, cause):
    status, out, errors = mnist(command)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert cause in errors


def test_the_suite_checks_and_times_each_form(device, monkeypatch):
    monkeypatch.setattr(mlp_train, "EXAMPLES", 300)
    monkeypatch.setattr(mlp_train, "STEPS", 4)
    rows = run_suite("mlp-train", device.location)["rows"]
    assert ("two-kernel" if device.is_gpu else "two-kernel/eager") in {row["case"] for row in rows}
    assert max(row["error"] for row in rows) < 1e-5
