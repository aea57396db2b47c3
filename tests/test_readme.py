"""The commands of the README and the tutorial, with options added that make them small."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image

from ptxgym.benchmarks.peers.torch_networks import resnet18
from ptxgym.cli import _parser, main
from ptxgym.runtime.toolchain import find_tool
from support.digits import made_up, write_idx
from support.kernels import PROBLEM

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ((ROOT / x).read_text("utf-8") for x in ("README.md", "docs/tutorial.md"))
SMALL = {
    "train matmul": "--sizes 16 --seconds 4 --agent random",
    "train": "--first",
    "sweep": "--seeds 1 --first --workers 1",
    "mnist": "--data digits --max-batches 2",
    "resnet": "--weights resnet.pth --algorithm 'implicit precomp gemm'",
    "simulate": "--t-end 0.1 --frames 2",
}
# Other tests run the like of each, so CI only parses these.
SLOW = "train examples/gelu.cu", "train my.cu", "train matmul", "sweep"
SLOW += "mnist", "resnet", "simulate"


def save_files(page):
    """Writes each code block that opens with a comment naming its file."""
    for text, name in re.findall(r"(?s)```(?:python|cuda)\n((?:#|//) (\w+\.\w+)\n.*?)```", page):
        Path(name).write_text(text)


def commands_of(page, program):
    shell = "".join(re.findall(r"(?s)```sh(.*?)```", page))
    return re.findall(rf"(?m)^{program} ([^#\n]*)", shell)


def run_commands(commands, small):
    for command in commands:
        options = next((y for x, y in small.items() if command.startswith(x)), "")
        if ".cu" not in command or find_tool("nvcc"):
            assert main(shlex.split(f"{command} {options}".replace("bits", "abs"))) == 0, command


@pytest.mark.parametrize("is_slow", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_readmes_commands_run(tmp_path, monkeypatch, is_slow):
    monkeypatch.chdir(tmp_path)
    save_files(README)
    shutil.copytree(Path(__file__).parents[1] / "examples", "examples")
    Path("my.cu").write_text("__device__ float f(float x) { return x * x / 2 + x; }")
    Path("fast.cu").write_text("__device__ float g(float x) { return x + x * x / 2; }")
    Path("problem.py").write_text(PROBLEM)
    Image.effect_noise((64, 48), 50).save("photo.jpg")
    write_idx(Path("digits"), made_up())
    torch.save(resnet18().state_dict(), "resnet.pth")
    commands = commands_of(README, "ptxgym")
    assert len(commands) >= 10
    assert all(_parser().parse_args(shlex.split(x)).run for x in commands)
    run_commands([x for x in commands if x.startswith(SLOW) == is_slow], SMALL)


@pytest.mark.long
def test_the_tutorials_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files(TUTORIAL)
    commands, (build,) = commands_of(TUTORIAL, "ptxgym"), commands_of(TUTORIAL, "nvcc")
    assert len(commands) >= 7
    # A run ends at its first program, so the longer budget only allows for a busy machine.
    run_commands(commands, {"train": "--first --seconds 120", "check": "--proof-seconds 1"})
    assert {"best.ptx", "best.cuh", "report.html"} <= {x.name for x in Path().glob("runs/sign-1/*")}
    if nvcc := find_tool("nvcc"):
        subprocess.run([nvcc, *shlex.split(build)], check=True)
