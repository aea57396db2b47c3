import json
import re
import subprocess
import sys

import pytest

from ptxgym.cli import main
from ptxgym.envs import SUITES
from ptxgym.runtime.cuda import has_driver
from support.kernels import PROVED

TASK = "from ptxgym.envs import *\nprint('loading')\ntask = Task(lambda x: ~x, [U32()], [U32()])\n"


@pytest.fixture
def ptxgym(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(TASK)
    (tmp_path / "right.sass").write_bytes("// é\r\nLOP.NOT R1, R0;\r\n".encode("utf-16"))
    (tmp_path / "wrong.sass").write_text("INEG R1, R0;")
    (tmp_path / "broken.sass").write_text("\nINEG R1 R0;")
    (tmp_path / "page.ptx").write_text("<html>")
    return lambda command: (main(command.split()), *capsys.readouterr())


@pytest.mark.long
def test_train_then_check(ptxgym):
    status, out, _ = ptxgym("train mine.py --agent random --first --arch sm_75 --out run --json")
    assert (status, json.loads(out)["solved"], json.loads(out)["settings"]["arch"]) == (0, True, 75)
    status, out, _ = ptxgym("check mine.py run/best.ptx --json")
    assert (status, json.loads(out)["evidence"]) == (0, PROVED)
    status, out, _ = ptxgym("train mine.py --resume --seconds 0.1 --out run --show-ptx")
    assert status == 0
    assert all(part in out for part in (".entry apply", "RET R", f"evidence: {PROVED}"))


def test_an_unsolved_run_exits_with_1(ptxgym):
    status, out, _ = ptxgym("train next-same-popcount --agent random --seconds 0.1 --device cpu")
    assert (status, "not solved" in out) == (1, True)


def test_check_says_right_or_gives_a_counterexample(ptxgym):
    assert ptxgym("check mine.py right.sass")[0] == 0
    status, out, _ = ptxgym("check mine.py wrong.sass")
    assert (status, "counterexample: for" in out) == (1, True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train florr-average", "did you mean floor-average"),
        ("train missing.py", "missing.py"),
        ("train abs --seconds 0", "positive"),
        ("train abs --seconds nan", "positive"),
        ("train abs --seed -1", "seed"),
        ("train abs --agent genius", "ppo or random"),
        ("train abs --device cpu --arch hopper", "sm_90"),
        ("train abs --device cpu --max-instructions 0", "1 to 24"),
        ("train abs --out mine.py", "not a folder"),
        ("train abs --resume", "no run"),
        ("train abs --device tpu", "cuda:N"),
        ("train abs --evaluations 0", "positive"),
        ("train abs --range 5", "LOW:HIGH"),
        ("train abs --range 9:-9", "empty"),
        ("train abs --without policy", "pretraining"),
        ("train abs --device cpu --ban MUFO", "did you mean"),
        ("train abs --device cpu --start broken.sass", "line 2"),
        ("train abs --device cpu --grammar page.ptx", "grammar is not usable"),
        ("train abs --device cpu --costs page.ptx", "damaged"),
        ("pretrain --steps 0", "positive"),
        ("calibrate --device cpu", "needs a GPU"),
        ("train", "TASK"),
        ("check abs broken.sass --device cpu", "line 2, column 9: expected ','"),
        ("check abs page.ptx --device cpu", ".version"),
        ("check abs missing.ptx", "No such file"),
        ("check max wrong.sass --exhaustive --device cpu", "too many"),
        ("bench discovery --device cpu", "needs a GPU"),
        *[("train abs --device cuda", "no NVIDIA driver")] * (not has_driver()),
    ],
)
def test_bad_input_gives_one_line_and_exit_2(ptxgym, tmp_path, command, cause):
    status, out, errors = ptxgym(command)
    errors = re.sub(r"ptxgym: preparing the search;.*\n", "", errors)  # with a cold cache
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert not (tmp_path / "runs").exists()


def test_tasks_and_doctor(ptxgym):
    listed = [task["name"] for task in json.loads(ptxgym("tasks --json")[1])["tasks"]]
    assert listed == [task.name for suite in SUITES.values() for task in suite]
    assert len(listed) >= 43
    status, out, _ = ptxgym("doctor --json")
    assert (status, json.loads(out)["cpu"]["works"]) == (0, True)
    assert has_driver() or "driver" in json.loads(out)["cuda"]["detail"]


def test_help_imports_nothing_heavy():
    script = (
        "import sys, ptxgym.cli as c; c._parser().format_help(); sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
