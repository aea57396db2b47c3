"""A wheel, installed away from the checkout, run from a folder with an envs/ and an agents/."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support.digits import made_up, write_idx

ROOT = Path(__file__).parents[1]
FOLDERS = [path.parent.name for path in ROOT.glob("*/__init__.py")]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built(source):
    """From a copy, since setuptools leaves its work in the tree."""
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {x.relative_to(source).as_posix() for x in source.glob("*/**/*") if x.is_file()}
    options = ["--no-deps", "--no-index", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", "wheel", *options, ".", cwd=source)
    return next(source.glob("*.whl")), files


def installed(wheel, home):
    """The dependencies are those of this environment, and come after the wheel."""
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": str(home), "platbase": str(home)})
    python = shutil.which("python", path=paths["scripts"])
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    pip = [sys.executable, "-m", "pip", "--python", python]
    call(*pip, "install", "--no-deps", "--no-index", wheel, env=environment)
    ours = [x for x in sys.path if x and not Path(x, "ptxgym").exists() and Path(x).is_dir()]
    Path(paths["purelib"], "dependencies.pth").write_text("\n".join(ours))
    where = call(python, "-P", "-c", "import ptxgym.cli as c; print(c.__file__)", env=environment)
    assert where.startswith(str(home))
    return shutil.which("ptxgym", path=paths["scripts"]), environment


@pytest.mark.parametrize("searches", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_wheel_is_whole_and_runs(tmp_path, searches):
    wheel, files = built(tmp_path / "source")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.removeprefix("ptxgym/") for name in names if name.startswith("ptxgym/")} == files
    assert {"grammar/sass.lark", "agents/learned/policy.npz"} < files
    assert {f"{name}/py.typed" for name in FOLDERS} < files
    assert any(name.endswith("LICENSE") for name in names)

    ptxgym, environment = installed(wheel, tmp_path / "venv")
    write_idx((work := tmp_path / "work") / "digits", made_up())
    for name in ("envs", "agents"):
        (work / name).mkdir()
        (work / name / "__init__.py").write_text("raise SystemExit('the wrong package')")

    def run(command):
        words = [*command.split(), "--device=cpu", "--json"]
        return json.loads(call(ptxgym, *words, cwd=work, env=environment))

    if searches:  # Numba compiles the search again for each installation.
        assert run("train abs --agent random --first --seconds 200")["solved"]
    assert run("simulate --t-end 0.1")["n"] == 32
    assert run("mnist train --data digits --epochs 3")["test_accuracy"] > 0.5
