import dataclasses
import json
from pathlib import Path

import pytest
import torch

from ptxgym.cli import main
from ptxgym.nn_ptx import explain, load
from ptxgym.nn_ptx.backend.operations import RULES
from ptxgym.nn_ptx.backend.page import bars_of
from support.kernels import PROBLEM


@pytest.fixture
def compile_text(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PTXGYM_CACHE", str(tmp_path / "cache"))
    torch.compiler.reset()

    def run(text, *options, name="problem.py", encoding="utf-8"):
        Path(name).write_text(text, encoding, newline="\r\n")
        return main(
            ["compile", name, "--out", "out", "--device", "cpu", *options]
        ), *capsys.readouterr()

    return run


def test_it_checks_and_writes_each_kernel(compile_text):
    status, out, _ = compile_text(PROBLEM, "--json", name="a&b.py", encoding="utf-8-sig")
    (kernel,) = (found := json.loads(out))["kernels"]
    assert (status, found["right"], kernel["operations"]) == (
        0,
        True,
        ["native_layer_norm", "relu"],
    )
    assert Path("out/kernel_0.ptx").read_text() == kernel["ptx"]
    assert "<h1>a&amp;b.py</h1>" in Path("out/report.html").read_text()


def test_a_wrong_result_exits_with_1(compile_text, monkeypatch):
    monkeypatch.setitem(RULES, "relu", RULES["abs"])
    status, out, _ = compile_text(PROBLEM, "--export", "model")
    assert status == 1 and "elements differ" in out and not Path("model").exists()
    assert 'class="wrong">Kernel 0: ptxgym_layer_norm_relu' in Path("out/report.html").read_text()


def test_repeated_layers_share_a_bar_unless_one_is_wrong():
    (kernel,) = explain(torch.relu, torch.ones(9)).kernels
    kernel = dataclasses.replace(kernel, seconds=3.0, floor_seconds=1.0)
    kernels = [dataclasses.replace(kernel, ptx=text) for text in "ababab"]
    assert bars_of(kernels, wrong_kernel=4) == [([4], 3, 1), ([1, 3, 5], 9, 3), ([0, 2], 6, 2)]


def test_a_right_model_is_exported(compile_text):
    assert compile_text(PROBLEM, "--export", "model")[0] == 0
    x = torch.randn(5, 33)
    expected = torch.nn.functional.layer_norm(x, (33,)).relu()
    torch.testing.assert_close(torch.from_numpy(load("model", "cpu")(x.numpy())), expected)


def with_body(body):
    return f"""import torch
class Model(torch.nn.Module):
    def forward(self, x):
        bad = torch.compiler.is_compiling()  # stands in for a miscompilation
        {body}
def get_inputs(): return [torch.randn(30, 30)]
def get_init_inputs(): return []
"""


@pytest.mark.parametrize(
    ("body", "status", "verdict"),
    [
        ("x.mul_(-5 if bad else 2)", 1, "input 0 is wrong"),
        ("return torch.nn.functional.dropout(x, 0.2) * (1 + bad)", 1, "the result is wrong"),
        ("return torch.nn.functional.dropout(x, 0.2)", 0, "right"),
        ("return (x - x.mean(0)).sum(0)", 3, "cannot tell"),
    ],
)
def test_each_verdict_has_its_status(compile_text, body, status, verdict):
    found, out, _ = compile_text(with_body(body), name="a{b}.c{.py")
    assert found == status and verdict in out


def test_a_reused_folder_keeps_no_older_kernel(compile_text):
    compile_text(with_body("return x.cumsum(0).cumsum(1)"))
    Path("out/kernel_notes.ptx").touch()
    assert Path("out/kernel_1.ptx").exists() and compile_text(with_body("return x * 2"))[0] == 0
    names = {x.name for x in Path("out").glob("kernel_*")}
    assert names == {"kernel_0.ptx", "kernel_0.sass", "kernel_notes.ptx"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("get_inputs", "inputs", "lacks get_inputs"),
        ("(5, 33)", "(5, 34)", "fails in eager PyTorch"),
        ("class Model", "klass Model", "problem.py"),
        (".relu()", ".i0()", "aten.i0 cannot run in PTX"),
    ],
)
def test_an_unusable_problem_is_named(compile_text, old, new, cause):
    status, _, error = compile_text(PROBLEM.replace(old, new), "--strict")
    assert status == 2 and cause in error and "Traceback" not in error
