import dataclasses
import json
import zlib
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from ptxgym.cli import main
from ptxgym.envs import KERNELS, KernelTask, KernelVerifier, TaskError
from ptxgym.envs.kernels.drafts import Draft, Rules
from ptxgym.envs.kernels.sampling import random_drafts
from ptxgym.envs.kernels.schedule import ACTIONS, Action, apply
from ptxgym.envs.kernels.stopwatch import Stopwatch
from ptxgym.envs.tasks.examples import with_examples
from ptxgym.files import FileError
from ptxgym.grammar.kernels import check, lower_kernel, parse_kernel
from ptxgym.grammar.program import SassError
from ptxgym.runtime.toolchain import assemble
from support.kernels import needs_toolkit

MATVEC = """FOR.GRID I0, m { MOV R0, 0.0;
    FOR I1, k { LDG R1, A[I0, I1]; LDG R2, x[I1]; FFMA R0, R1, R2, R0; } STG y[I0], R0; }"""
MATMUL = """FOR.GRID I0, m { FOR.GRID I1, n { MOV R0, 0.0;
    FOR I2, k { LDG R1, A[I0, I2]; LDG R2, B[I2, I1]; FFMA R0, R1, R2, R0; }
    STG C[I0, I1], R0; } }"""
# Its loop is not a sum, so an extra round, or one out of order, changes the result.
HORNER = """FOR.GRID I0, m { FOR.GRID I1, n { LDG R0, b[I1 + 2];
    FOR I2, k { LDG R1, A[I2, I0]; FFMA R0, R0, 0.5, R1;
        FOR I3, 3 { LDG R2, b[I1 + I3]; FMAX R0, R0, R2; } }
    STG Y[I0, I1], R0; } }"""


def horner(a, b):
    y = np.tile(b[2:], (a.shape[1], 1))
    for row in a:
        y = np.maximum(y / 2 + row[:, None], np.maximum.reduce([b[:-2], b[1:-1], b[2:]]))
    return y


ODD = {"m": 37, "n": 22, "k": 13}
STARTS = [
    (dataclasses.replace(KERNELS["matmul"], sizes=ODD), MATMUL),
    (dataclasses.replace(KERNELS["matmul"], sizes={"m": 12, "n": 20, "k": 28}), MATMUL),
    (KernelTask(horner, {"A": "k m", "b": "n+2"}, {"Y": "m n"}, ODD), HORNER),
]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", range(9))
def test_random_rewrites_keep_the_result(device, seed):
    (task, text), rng = STARTS[seed % 3], np.random.default_rng(seed)
    stopwatch, small = (
        Stopwatch(task, device),
        [x for x in ACTIONS if x.amount <= 4 or device.is_gpu],
    )
    for _ in range(8 if device.is_gpu else 1):
        kernel = parse_kernel(text)
        for _ in range(7):
            results = (
                apply(kernel, small[n], task.shapes, task.sizes)
                for n in rng.permutation(len(small))
            )
            kernel = next(
                (
                    x
                    for x in results
                    if x
                    and (device.is_gpu or len(lower_kernel(x, task.shapes, task.sizes).ptx) < 14000)
                ),
                kernel,
            )
        assert parse_kernel(str(kernel)) == kernel != parse_kernel(text)
        assert stopwatch.seconds(lower_kernel(kernel, task.shapes, task.sizes)), str(kernel)


def test_the_usual_schedule_uses_vectors_and_shared_memory(device):
    task, kernel = STARTS[1][0], parse_kernel(MATMUL)
    steps = [("tile", 0, 2), ("vectorise", 1, 4), ("bind", 0, 4), ("bind", 1, 2), ("unroll", 2, 4)]
    for step in [*steps, ("reorder", 0), ("stage", 0, 1), ("stage", 0, 0)]:
        kernel = apply(kernel, Action(*step), task.shapes, task.sizes)
    lowered = lower_kernel(kernel, task.shapes, task.sizes)
    assert [lowered.ptx.count(x) for x in ("bar.sync", "ld.shared.v4", "st.global.v4")] == [2, 4, 2]
    assert lowered.block == 8 and Stopwatch(task, device).seconds(lowered)
    wrong = parse_kernel(MATMUL.replace("MOV R0, 0.0", "MOV R0, 0.001"))
    assert Stopwatch(task, device).seconds(lower_kernel(wrong, task.shapes, task.sizes)) is None


@needs_toolkit
@pytest.mark.parametrize("name", KERNELS)
def test_whatever_the_mask_allows_parses_and_is_in_bounds_at_any_size(name):
    task = KERNELS[name]
    for draft in random_drafts(Rules(task, 10), np.random.default_rng(0), 40):
        kernel = draft.kernel(draft.visible[-1:])
        assert parse_kernel(str(kernel)) == kernel
        for sizes in (task.sizes, task.other_sizes(1, 9, 2), task.other_sizes(9, 2, 1)):
            check(kernel, task.shapes, sizes)
    assert assemble(lower_kernel(kernel, task.shapes, task.sizes).ptx, 75)


def test_the_masks_stay_as_recorded_when_the_grammar_grows():
    rng, masks = np.random.default_rng(0), []
    for name in ("matvec", "matmul", "matmul-4x4"):
        for _ in range(100):
            draft = Draft(Rules(KERNELS[name], 10))
            while draft.allowed:
                masks.append(draft.allowed)
                draft.add(draft.allowed[int(rng.random() * len(draft.allowed))])
    assert zlib.crc32(str(masks).encode()) == 2934645773


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x[I1]", "x[I1 + 1]", "out of bounds"),
        ("x[I1]", "x[I0]", "out of bounds"),
        ("x[I1]", "x[I7]", "no loop around it"),
        ("x[I1]", "y[I1]", r"one of: A\[m, k\]"),
        ("y[I0]", "y[0]", "several values of I0"),
        ("MOV R0, 0.0;", "", "reads R0 before"),
        ("MOV R0, 0.0;", "MOV R0, 0.0; BAR;", "needs a block"),
        ("STG y[I0], R0;", "", "exactly one STG"),
        ("FOR I1, k", "FOR I1, j", "positive count"),
        ("FOR I1, k", "FOR.UNROLL I1, 99999", "unrolls to more"),
        ("FOR I1, k", "FOR.GRID I1, k", "enclose all else"),
        ("R0; } STG", "R0 } STG", "line 2.*found '}'"),
        ("MOV R0, 0.0;", "FOR I9, 1 {" * 999, "nest deeper"),
    ],
)
def test_an_unsafe_kernel_is_refused(old, new, cause):
    task = KERNELS["matvec"]
    with pytest.raises(SassError, match=cause):
        lower_kernel(parse_kernel(MATVEC.replace(old, new)), task.shapes, task.sizes)


def test_the_verifier_catches_cheats(device):
    task = dataclasses.replace(KERNELS["matvec"], sizes={"m": 9, "k": 1})
    ptx = lower_kernel(parse_kernel(MATVEC), task.shapes, task.sizes).ptx
    cheats = {
        MATVEC.replace("I1, k", "I1, 1"): "should be",  # right only at the task's own sizes
        MATVEC.replace("STG", "@(I0 < 8) STG"): r"y[8] should be",
        ptx.replace("    ret;", "st.global.b32 [%array_y+36], %thread; ret;"): "outside y",
        ptx.replace("    ret;", "st.global.b32 [%array_x], %thread; ret;"): "writes to x",
    }
    with closing(KernelVerifier(task, device)) as verifier:
        assert verifier.check(ptx).right
        for text, cause in cheats.items():
            assert cause in verifier.check(text).reason


@pytest.mark.filterwarnings("error")
def test_both_environments_pass_gymnasiums_checks(device):
    task = KernelTask(lambda a, x: a @ x, {"A": "m k", "x": "k"}, {"y": "m"}, {"m": 64, "k": 48})
    env = gymnasium.make("ptxgym.envs:Kernel-v1", task=task, device=device).unwrapped
    check_env(env)
    env.reset()
    for token in "MOV,0.0,FOR,size 1,LDG,array 0,LDG,FFMA,R0,R1,},STG".split(","):
        _, reward, done, _, info = env.step(env.tokens.index(token))
    assert done and reward > 2 and "FFMA R0, R2, R1, R0;" in info["program"]
    env = gymnasium.make("ptxgym.envs:Schedule-v0", task=task, device=device).unwrapped
    check_env(env)
    before = env.reset()[1]
    _, reward, done, _, info = env.step(env.actions.index(Action("unroll", 1, 2)))
    assert not done and reward == pytest.approx(np.log2(before["seconds"] / info["seconds"]))
    assert info["device"] == device.name and "FOR.UNROLL" in env.render()


def test_the_command_writes_tunes_and_checks_from_examples(device, capsys):
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 4, 4))
    text = "\r\n\r\n".join(
        "\r\n".join(", ".join(map(str, row)) for row in x) for x in (a, b, c, a @ b + c)
    )
    Path("four.txt").write_text(text)
    line = ["matmul", "--examples", "four.txt", "--device", device.location, "--json"]
    assert main(["train", *line, "--out", "run"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["sizes"] == dict.fromkeys("mnk", 4) and "C[I0, I1]" in report["sass"]
    assert main(["train", *line, "--out", "run", "--resume", "--tune", "--seconds", "0.5"]) == 0
    assert json.loads(capsys.readouterr().out)["tuning"]["on_gpu"] == device.is_gpu
    assert main(["check", "matmul-4x4", "run/best.ptx", "--device", device.location]) == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2\n3\n", "line 2: 1 values, where the rows above have 2"),
        ("1 x\n", "line 1: 'x' is not a number"),
        ("1 2\n\n1 2\n\n5\n", r"line 3: B has shape \(1, 2\), and must have \(2, 2\)"),
        ("1 2\n\n1\n2\n\n1\n\n7\n", r"line 8: D\[0, 0\] is 7, but D = A B \+ C gives 6"),
        ("1\n\n1\n", "2 matrices, the last at line 3"),
    ],
)
def test_bad_examples_are_refused_with_their_line(text, cause):
    Path("a.txt").write_text(text)
    with pytest.raises(FileError, match=cause):
        with_examples(KERNELS["matmul"], "a.txt")


def test_examples_from_an_archive_and_bad_tasks():
    np.savez("a.npz", b=np.ones((3, 5)), a=np.ones((2, 3)), c=np.full((2, 5), 3))
    assert with_examples(KERNELS["matmul"], "a.npz").sizes == {"m": 2, "k": 3, "n": 5}
    for change, cause in (
        ({"inputs": {"A": "m j"}}, "'j'"),
        ({"sizes": {"m": 10**6, "k": 10**6}}, "limit"),
        ({"rtol": 1}, "rtol"),
    ):
        with pytest.raises(TaskError, match=cause):
            dataclasses.replace(KERNELS["matvec"], **change)


def test_examples_from_a_spreadsheet(tmp_path):
    text = "sep=;\n0,5;2\n3;4\n;\n1;0\n0;1\n;\n0,5;2\n3;4\n"
    (path := tmp_path / "sheet.csv").write_text(text)
    assert with_examples(KERNELS["matmul"], path).examples[0][0].tolist() == [[0.5, 2], [3, 4]]
    path.write_text(text.replace("0,5", "#DIV/0!"))
    with pytest.raises(FileError, match="line 2: '#DIV/0!' is not a number"):
        with_examples(KERNELS["matmul"], path)
