"""The README's commands, as they stand there, with options added that make them small."""

import re
import shlex
from pathlib import Path

import torch
from PIL import Image

from ptxgym.benchmarks.torch_networks import resnet18
from ptxgym.cli import main
from ptxgym.runtime.toolchain import find_tool
from support.digits import made_up, write_idx

README = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
SMALL = {
    "train matmul": "--sizes 16 --seconds 4 --agent random",
    "train": "--first",
    "sweep": "--seeds 1 --first --workers 1",
    "mnist": "--data digits --epochs 1",
    "resnet": "--weights resnet.pth --algorithm 'implicit precomp gemm'",
    "simulate": "--t-end 0.1 --frames 2",
}


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_task.py").write_text(re.findall(r"(?s)```python\n(# my_task.*?)```", README)[0])
    Path("my.cu").write_text("__device__ float f(float x) { return x * x / 2 + x; }")
    Path("fast.cu").write_text("__device__ float g(float x) { return x + x * x / 2; }")
    Image.effect_noise((64, 48), 50).save("photo.jpg")
    write_idx(Path("digits"), made_up())
    torch.save(resnet18().state_dict(), "resnet.pth")
    commands = re.findall(
        r"(?m)^ptxgym ([^#\n]*)", "".join(re.findall(r"(?s)```sh(.*?)```", README))
    )
    assert len(commands) >= 10
    for command in commands:
        small = next((y for x, y in SMALL.items() if command.startswith(x)), "")
        if ".cu" not in command or find_tool("nvcc"):
            assert main(shlex.split(f"{command} {small}".replace("bits", "abs"))) == 0, command
