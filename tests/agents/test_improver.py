"""A run that starts from the user's function, and what it hands back."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from ptxgym import agents
from ptxgym.agents.common.drafts import draft_of
from ptxgym.agents.common.search import Progress, Search
from ptxgym.agents.improver.climb import Climb
from ptxgym.agents.train.page import write_page
from ptxgym.benchmarks.gallery import gallery
from ptxgym.cli import main
from ptxgym.envs import F32, U32, Scorer, Task, Verifier, find_task
from ptxgym.envs.speed.estimates import estimate
from ptxgym.envs.speed.rivals import Habits, Rivals
from ptxgym.envs.tasks.suites.functions import FUNCTIONS
from ptxgym.grammar import TABLE, Language, lower_body
from support.kernels import needs_toolkit

CUDA = """
__device__ unsigned count(unsigned x) { unsigned n = 0; for (; x; x >>= 1) n += x & 1; return n; }
__device__ unsigned count_by_hand(unsigned x) { return __popc(x >> 16) + __popc(x << 16); }
__device__ unsigned next(unsigned x) { return x + 1; }
__device__ unsigned walk(unsigned x, unsigned n) { while (n--) x = x * x + 7; return x; }
__device__ unsigned long_one(unsigned x) {
#pragma unroll
    for (int i = 0; i < 100; i++) x = (x ^ x >> 7) * (2 * i + 3);
    return x;
}
__device__ float gated(float x, float up) { return x / (1 + expf(-x)) * up; }
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.cu").write_text(CUDA)


def trained(task, device="cpu", **options):
    return agents.train(task, out="run", device=device, progress=False, **options)


@pytest.mark.long
def test_a_numpy_reference_is_lifted_on_request():
    pytest.importorskip("z3")
    task = Task(lambda x: x % 3, [U32()], [U32()])
    report = trained(task, lift=True, agent="enumerate", evaluations=1000, proof_seconds=0)
    assert report.solved and "IREM.U32" in report.lifted
    with pytest.raises(ValueError, match="only on integers"):
        agents.train("gelu", lift=True, device="cpu")


@pytest.mark.long
@needs_toolkit
def test_a_loop_becomes_one_instruction_and_the_header_can_be_checked(device, tmp_path, capsys):
    report = trained("mine.cu:count", device, agent="enumerate", evaluations=100_000)
    assert report.sass.startswith("POPC") and report.verdict.startswith("take ours: yours ")
    assert report.cycles["nvcc -O3"] > 3 * report.cycles["ours"]
    page = (tmp_path / "run" / "report.html").read_text()
    assert (
        page.index(report.verdict)
        < page.index("<table>")
        < page.index("SHR.U32")
        < page.index("POPC")
    )
    busy = dataclasses.replace(report, timing={"note": "not timed: the card was busy"})
    write_page(tmp_path / "busy.html", busy, Progress(), find_task("popcount"))
    assert "the card was busy" in (tmp_path / "busy.html").read_text()
    arguments = ["check", "mine.cu:count", "run/best.cuh", "--device", device.location, "--json"]
    assert main(arguments) == 0
    assert json.loads(capsys.readouterr().out)["evidence"] in ("proved", "exhaustive")


@needs_toolkit
@pytest.mark.long
def test_a_window_of_floats_spends_the_error_that_the_rest_leaves(tmp_path):
    task = find_task("mine.cu:gated", ranges=[(-8, 8), (-4, 4)], atol=5e-3, device="cpu")
    report = trained(task, evaluations=2_000_000, proof_seconds=0)
    assert not report.keep_yours and "--use_fast_math" in report.verdict
    assert "FDIV" in report.lifted and "FDIV" not in report.sass and "fitter" in report.authors
    assert "error over the range" in (tmp_path / "run" / "report.html").read_text()


@needs_toolkit
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        pytest.param("next", "yours 2", marks=pytest.mark.long),
        ("walk", "a loop has no bound"),
        pytest.param("long_one", "it is longer than 256", marks=pytest.mark.long),
    ],
)
def test_where_nothing_is_gained_the_header_calls_the_original(tmp_path, name, reason):
    report = trained(f"mine.cu:{name}", agent="enumerate", evaluations=1000, proof_seconds=1)
    assert report.solved and report.keep_yours and f"verdict: keep yours: {reason}" in str(report)
    header = (tmp_path / "run" / "best.cuh").read_text()
    assert f"return {name}(x0" in header and "asm" not in header
    assert json.loads((tmp_path / "run" / "report.json").read_text())["verdict"] == report.verdict


@needs_toolkit
@pytest.mark.long
def test_a_run_starts_from_the_users_fast_version_and_goes_on_from_its_best(tmp_path):
    options = {"agent": "random", "evaluations": 10, "proof_seconds": 0}
    report = trained("popcount", start="mine.cu:count_by_hand", **options)
    assert report.sass.count("POPC") == 2 and set(report.authors) == {"user"}
    shutil.rmtree(tmp_path / "run")
    report = trained("mine.cu:count", **options)
    assert (
        len(report.authors) > 32
        and trained("mine.cu:count", resume=True, **options).sass == report.sass
    )


@needs_toolkit
def test_a_comparison_that_ptxas_drops_is_noticed():
    """It takes -1 < |x| to be true, and so would give a NaN the wrong side."""
    task = Task(lambda x: x, [F32()], [F32()])
    scorer = Scorer(task, device="cpu", table=TABLE)
    climb = Climb(Search(scorer, agents.Settings(), Progress()), scorer)
    texts = ["FABS R1, R0; FSETP.LT P0, -1.0, R1;", "FSETP.EQ P0, R0, R0;"]
    programs = [Language().parse(x + "SEL R2, R0, 5, P0;") for x in texts]
    risky, plain = (draft_of(scorer, x, [0] * 3) for x in programs)
    assert climb.dropped(plain) == 0
    assert climb.dropped(risky) == (climb.cycles(risky) < climb.cycles(plain))


@needs_toolkit
@pytest.mark.parametrize(
    ("task", "keeps"), [("floor-average", 1), ("exp2-without-sfu", 1), ("gelu", 0)]
)
def test_the_estimate_knows_the_gallerys_losers(task, keeps):
    with Verifier(task, "cpu") as verifier:
        rivals, inputs = Rivals(verifier, Habits()), len(verifier.task.inputs)
        body = lower_body(Language().parse(gallery()[task]["sass"]), inputs, 1)
        ours = estimate(body, verifier.device.arch).cycles
        assert rivals.estimated(ours).keep_yours == keeps


@needs_toolkit
@pytest.mark.long
def test_a_built_in_function_has_its_range_and_its_meaning():
    task = find_task("divmod-56", device="cpu")
    assert (len(FUNCTIONS), task.name, task.inputs[0].high) == (18, "divmod-56", 2**20)
    np.testing.assert_array_equal(task.expected(np.array([[1000]], np.uint32)), [[17], [48]])
