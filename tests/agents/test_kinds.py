"""A kind of task that the product has never heard of needs registrations, and no branch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ptxgym.agents.common.folder import RUN, RunFolder
from ptxgym.agents.common.report import BaseReport
from ptxgym.agents.sweep.plan import plan
from ptxgym.agents.train.run import KINDS, Kind
from ptxgym.cli import main
from ptxgym.envs import Verdict
from ptxgym.envs.checking.submissions import check_submission
from ptxgym.envs.tasks.base import BaseTask
from ptxgym.envs.tasks.spec import with_options
from ptxgym.files import Format


@dataclass(frozen=True)
class Riddle(BaseTask):
    KIND = "a riddle"
    answer: str
    name: str = "task"

    def identity(self):
        return asdict(self)


@dataclass
class Answer(BaseReport):
    FORMAT = Format("riddle-report", 1)
    sass: str
    folder: str
    resumed: bool
    solved, interrupted, ptx, notes = True, False, None, ()

    def as_json(self):
        return asdict(self)


def solve(task, *, out, resume, **_):
    with RunFolder(task, out, resume) as folder:
        RUN.write_json(folder.path / "run.json", task.identity())
        (report := Answer(task.answer, str(folder.path), resume)).save()
    return report


def test_a_third_kind_is_loaded_trained_resumed_checked_and_planned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(KINDS, Riddle, Kind(solve, lambda options: None, "best.sass"))
    monkeypatch.setattr("builtins.Riddle", Riddle, raising=False)
    with_options.register(Riddle, lambda task, spec, device: task)
    check_submission.register(
        Riddle, lambda task, x: (Verdict("right" if x.text == task.answer else "wrong", "so"), [])
    )
    Path("sphinx.py").write_text("task = Riddle('man')")
    for more in ([], ["--resume"]):
        assert main(["train", "sphinx.py", "--json", *more]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["format"], report["resumed"]) == ("riddle-report", bool(more))
        assert Path(report["folder"]) == Path("runs/sphinx-1")
    assert main(["check", "sphinx.py", "runs/sphinx-1/best.sass"]) == 0
    assert main(["check", "sphinx.py", "sphinx.py"]) == 1
    (job,) = plan("sphinx.py", "random", 1, tmp_path / "sweep", {})
    assert job.conditions["task"] == {"answer": "man", "name": "sphinx"}


def test_evolve_tunes_kernels_and_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("k.sass").write_text(
        "FOR.GRID I0, n { LDG R0, x[I0]; LDG R1, y[I0]; FADD R2, R0, R1; STG z[I0], R2; }"
    )
    line = ["--agent=evolve", "--seconds=0.5", "--device=cpu", "--json"]
    assert main(["train", "vector-add", "--sizes=999", "--start=k.sass", "--tune", *line]) == 0
    assert json.loads(capsys.readouterr().out)["tuning"]["kernels"] > 1
    assert main(["train", "abs", *line]) == 2
    assert "only kernel tasks" in capsys.readouterr().err
