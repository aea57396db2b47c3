import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ptxgym.attention_sim import PhaseDiagram, Run, read_points
from ptxgym.attention_sim.stepper import Stepper
from ptxgym.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
POINTS = np.array([[0.5, -1.25, 2.0], [1.0, 0.1234567890123, -3.5], [7.0, 0.0, 1e-3]])


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(capsys, line, status=0):
    assert main(["simulate", "--device", "cpu", "--json", *line.split()]) == status
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_a_users_points_are_run_saved_and_drawn(capsys):
    np.save("points.npy", np.eye(4))
    fields, progress = simulate(capsys, "points.npy --beta 0 --t-end 1 --frames 4 --gif a.gif")
    assert fields["mean"] == pytest.approx(0.614979459) and "100%" in progress
    saved = np.load("particles.npz")
    assert saved["trajectory"].shape == (4, 4, 4) and saved["clusters"].tolist() == [4] * 4
    assert Image.open("a.gif").n_frames == 4 and np.ptp(Image.open("particles.png")) > 200
    fields, _ = simulate(capsys, "particles.npz --beta 0 --t-end 9 --dt 0.1 --out on.npz")
    assert fields["clusters"] == 1


def test_the_gaussian_demo_has_20_particles_for_10_steps(capsys):
    simulate(capsys, "--model gaussian")
    assert Run.load("particles.npz").trajectory.shape == (11, 20, 3)


def test_the_phase_diagram(capsys):
    simulate(capsys, "--phase-diagram --d 2,4 --n 6 --starts 2 --betas 3 --dt 0.5")
    diagram = PhaseDiagram.load("phase-diagram.npz")
    assert diagram.shares.shape == (2, 3, 61) and diagram.shares[:, 0, -1].tolist() == [1, 1]
    assert Image.open("phase-diagram.png").format == "PNG"


def test_ctrl_c_keeps_the_frames_so_far_and_an_older_run(capsys, monkeypatch):
    Path("particles.npz").write_text("older")
    steps, step = iter(range(25)), Stepper.step

    def interrupted(self, dt):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        step(self, dt)

    monkeypatch.setattr(Stepper, "step", interrupted)
    assert main(["simulate", "--device", "cpu", "--d", "2"]) == 130
    assert Run.load("particles.partial.npz").times.tolist() == [0, 0.1, 0.2]
    assert Path("particles.npz").read_text() == "older"


def test_only_a_finished_phase_diagram_replaces_an_older_one(capsys, monkeypatch):
    older = [Path("phase-diagram.npz"), Path("phase-diagram.png")]
    for path in older:
        path.write_text("older")
    line, step = "--phase-diagram --d 2,4 --n 6 --starts 2 --betas 3 --dt 0.5", Stepper.step
    steps = iter(range(70))  # The first panel takes 60.

    def interrupted(self, dt):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        step(self, dt)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "step", interrupted)
        assert main(["simulate", "--device", "cpu", *line.split()]) == 130
    assert [path.read_text() for path in older] == ["older"] * 2
    assert PhaseDiagram.load("phase-diagram.partial.npz").dimensions.tolist() == [2]
    simulate(capsys, line)
    assert PhaseDiagram.load(older[0]).dimensions.tolist() == [2, 4]
    assert sorted(Path().iterdir()) == older


@pytest.mark.parametrize(
    ("header", "label", "mark"),
    [
        ("", "", ","),
        ("x;y;z\n", "", ";"),
        ("0,1,2\n", "", ","),
        (",0,1,2\n", "{},", ","),
        ("token,a,b,c\n", '"so, {}",', ","),
        ("", "word{} ", " "),
    ],
)
def test_tables_of_points_as_programs_save_them(header, label, mark):
    rows = [label.format(i) + mark.join(map(str, row)) for i, row in enumerate(POINTS.tolist())]
    Path("points.csv").write_text(header + "\n".join(rows))
    np.testing.assert_array_equal(read_points("points.csv"), POINTS)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nan.csv", "NaN at index (0, 0)"),
        ("objects.npy", "not a usable .npy"),
        ("missing.npy", "No such file"),
        ("nan.csv --n 4", "is for random starts"),
        ("--dt 0", "dt must be"),
        ("--threshold 2", "threshold"),
        ("--n 1000000 --frames 1000", "too large to keep"),
        ("--n 99999999999", "n must be"),
        ("--out a.csv", "must end in .npz"),
        ("--phase-diagram --model usa", "does not go with"),
        ("--width 2", "not a setting of this model"),
    ],
)
def test_bad_input(capsys, line, cause):
    Path("nan.csv").write_text("nan,nan,1\n1,2,3\n")
    np.save("objects.npy", np.array([print]))
    assert cause in simulate(capsys, line, status=2)[0]["error"]
    assert not list(Path().glob("*.npz"))


def test_files_of_version_1_open():
    run = Run.load(FIXTURES / "particles_v1.npz")
    assert (run.final.shape, run.dynamics.Q.shape, run.settings["dt"]) == ((4, 2), (2, 2, 2), 0.01)
    assert PhaseDiagram.load(FIXTURES / "phase_diagram_v1.npz").shares.shape == (1, 2, 3)
