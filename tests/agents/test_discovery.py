"""The default agent and its parts, on tasks that are not built in. Budgets count evaluations."""

import html
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from ptxgym import agents
from ptxgym.agents.common.drafts import Author, Draft, draft_of
from ptxgym.agents.common.search import Progress, Search
from ptxgym.agents.finisher.outputs import OutputSolver
from ptxgym.agents.fitter.fitter import Fitter
from ptxgym.agents.learned.episodes import Observation
from ptxgym.agents.learned.hindsight import Hindsight
from ptxgym.agents.learned.learner import Learner, Rollout
from ptxgym.agents.learned.network import POLICY, SHIPPED, load_policy
from ptxgym.agents.learned.pretraining import new_policy
from ptxgym.agents.train import checkpoint
from ptxgym.cli import main
from ptxgym.envs import F32, S32, U32, BF16x2, F16x2, Scorer, Task
from ptxgym.envs.checking import verifier
from ptxgym.envs.speed.calibration import COSTS
from ptxgym.files import FileError
from ptxgym.grammar import mask
from ptxgym.grammar.code import RESULT, decode, encode
from ptxgym.grammar.language import GRAMMAR
from ptxgym.runtime import open_device

GRAY = Task(lambda x: x ^ (x >> 1), [U32()], [U32()])
HARD = Task(lambda x: x * x * x % 1000003, [U32()], [U32()])
CODES = np.array([3, 250, 17, 96, 41, 7, 180, 66], np.uint32)


@pytest.fixture(scope="module")
def fast():
    return open_device("cpu")


@pytest.fixture(autouse=True)
def brief_checks(monkeypatch):
    """These tests are about finding programs. Those of the verifier keep its million inputs."""
    monkeypatch.setattr(verifier, "FRESH_INPUTS", 1 << 12)


@pytest.fixture
def train(fast, tmp_path):
    folders = (tmp_path / f"run-{index}" for index in range(99))
    return lambda task, **x: agents.train(task, device=fast, out=next(folders), **x)


def unverified(task, device, evaluations):
    """A search that keeps what passes the screen, and starts no worker."""
    search = Search(Scorer(task, device=device), agents.Settings(), Progress())
    offered = []
    search.offer = lambda candidate, _: offered.append(candidate)
    search.start(None, evaluations)
    return search, offered


def word(reference, inputs=1, type_=U32):
    return Task(reference, [type_()] * inputs, [type_()])


def fields(x, *shifts, bits):
    return np.stack([x >> shift & (1 << bits) - 1 for shift in shifts], 1).astype(float)


@pytest.mark.parametrize(
    ("task", "length"),
    [
        (word(lambda x: x * 0x2545F491 + 0x1234567), 1),
        (word(lambda x, y: x & 0x0FF00FF1 | ~y & 0xF00FF00E, 2), 1),
        (word(lambda x, y: x >> 24 | 0xFF00 * (y >> 7 & 1) | y & 0xFFFF0000, 2), 1),
        (word(lambda x: np.clip(x, -77, 1000), type_=S32), 2),
        (word(lambda x: x // 10), 2),
        (word(lambda x: (x ^ x >> 16) * 0x45D9F3B), 3),
        (word(lambda x, y: np.where(x < y, 12345, x), 2), 2),
        (word(lambda x: CODES[x & 7] | CODES[x >> 4 & 7] << 8), 3),
        (Task(lambda x: fields(x, 2, 18, bits=3) / 4 - 1, [U32()], [F16x2()]), 2),
        (Task(lambda x: fields(x, 0, 16, bits=6) + 3, [U32()], [BF16x2()]), 2),
    ],
)
def test_the_finisher_solves_for_constants(fast, task, length):
    search, offered = unverified(task, fast, 400_000)
    OutputSolver(search).begin()
    assert 0 < len(offered[0].code) <= length


def test_the_fitter_finds_a_formula_and_its_constants(fast):
    task = Task(lambda x: 1.7 * np.exp(-0.3 * x) + 0.2, [F32(-3, 3)], [F32()], atol=1e-4)
    search, offered = unverified(task, fast, 300_000)
    fitter = Fitter(search, 0, search.submit)
    while search.goes_on():
        fitter.breed()
    assert len(offered[-1].code) <= 6 and search.scorer.largest_error(offered[-1]) < 1e-4


def test_a_draft_computes_what_its_guarded_program_does(fast):
    scorer = Scorer(word(lambda x, y: x, 2), device=fast, max_instructions=8)
    codes, lengths = mask.sample(scorer.rules, 400, np.random.default_rng(0))
    guarded, rows = 0, scorer.language.instructions
    for code, length in zip(codes, lengths, strict=True):
        if length and code[length - 1, RESULT] < 32:
            program = decode(code[:length], [code[length - 1, RESULT]], rows)
            draft = draft_of(scorer, program, [Author.USER] * length).trimmed()
            file = np.zeros((1, 39, 32), np.uint32)
            file[0, :2] = scorer.probes.inputs
            for statement in code[:length]:
                values = scorer.screen.extend(statement[None], np.zeros(1), fast.share(file))
            np.testing.assert_array_equal(draft.values(scorer)[draft.results[0]], values[0])
            guarded += any(x.guard for x in program.statements)
    assert guarded > 10 and Draft.empty(scorer).candidate(scorer) is None


@pytest.fixture(scope="module")
def hindsight(fast):
    return Hindsight([U32()], fast, None)


def test_pretraining_never_sees_a_built_in_solution(hindsight):
    scorer = hindsight.scorer
    texts = [
        "IADD R1, R0, -1; LOP.AND R2, R1, R0; BREV R3, R2;",
        "BREV R1, R0; INEG R2, R1; BREV R3, R2;",
    ]
    codes = [encode(scorer.language.parse(x), scorer.language.instructions)[0] for x in texts]
    assert hindsight.solve_built_in(np.array(codes), np.array([3, 3])).tolist() == [True, False]
    assert not hindsight.solve_built_in(*hindsight.programs(np.random.default_rng(1))).any()


def test_the_shipped_policy_reads_the_task_and_ppo_moves_it(hindsight):
    observation, tokens = hindsight.examples(np.random.default_rng(2))
    observation, tokens = Observation(*(x[:3000] for x in observation)), tokens[:3000]
    policy, untrained = (new_policy(hindsight.scorer.words, 0) for _ in range(2))
    assert load_policy(SHIPPED, policy, hindsight.scorer)[1] and SHIPPED.stat().st_size < 5e6

    def logs(policy, observation):
        return policy(observation)[0][range(len(tokens)), tokens].detach().numpy()

    before = logs(policy, observation)
    blind = observation._replace(features=np.roll(observation.features, 1, 0))
    assert before.mean() > 0.2 + max(
        logs(untrained, observation).mean(), logs(policy, blind).mean()
    )
    paid = tokens % 2 == 0
    Learner(policy).update(Rollout(observation, tokens, paid.astype(float)))
    change = logs(policy, observation) - before
    assert change[paid].mean() > 0 > change[~paid].mean()


def test_pretraining_writes_a_policy_that_a_seed_repeats(tmp_path, monkeypatch, capsys, train):
    monkeypatch.setattr("ptxgym.agents.learned.pretraining.SIGNATURES", [[U32()]])
    monkeypatch.setattr("ptxgym.agents.learned.hindsight._DRAWN", 4096)
    paths = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for path in paths:
        assert main(["pretrain", "--steps=8", f"--out={path}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["steps"] == 8
    (fields, first), (_, second) = map(POLICY.read_arrays, paths)
    assert all(np.array_equal(first[x], second[x]) for x in first) and first["logits.weight"].any()
    assert main(["pretrain", f"--out={paths[0]}"]) == 2
    POLICY.write_arrays(paths[1], fields | {"tokens": fields["tokens"][:-1]}, second)
    with pytest.raises(FileError, match="damaged"):
        agents.train("abs", 1, policy=paths[1], device="cpu", out=tmp_path / "run")
    POLICY.write_arrays(paths[1], fields | {"tokens": fields["tokens"][1:]}, second)
    with pytest.raises(FileError, match="does not fit the grammar"):
        train(GRAY, policy=paths[1])


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "agent", "evaluations"),
    [
        (HARD, "ppo", 250_000),
        (Task(np.arctan, [F32(-2, 2)], [F32()], atol=1e-2), "ppo", 25_000),
        (HARD, "mcmc", 20_001),
    ],
)
def test_a_seed_and_a_budget_of_evaluations_repeat_a_run(
    train, monkeypatch, task, agent, evaluations
):
    monkeypatch.setattr("ptxgym.agents.finisher.outputs.THOROUGH", 1000)

    def record(seed):
        report = train(task, agent=agent, evaluations=evaluations, seed=seed)
        assert report.evaluations == evaluations and report.episodes > 1
        with np.load(report.folder / "checkpoint.npz") as saved:
            weights = [saved[x].tobytes() for x in saved if x.startswith("policy")]
        return report.sass, report.closest, report.closeness, report.found, weights

    assert record(3) == record(3) != record(4)


@pytest.mark.parametrize("agent", ["mcmc", "enumerate"])
def test_a_baseline_solves_a_short_task(train, agent):
    report = train(GRAY, agent=agent, evaluations=5_000_000, first=True)
    assert report.solved and len(report.authors) == report.instructions


@pytest.mark.long
def test_a_users_program_is_made_faster_and_the_report_says_who_wrote_what(train, tmp_path):
    def mixed(x):
        x = (x ^ x >> 15) * 0x2C1B3C6D
        return (x ^ x >> 12) * 0x297A2D39 + 7

    (tmp_path / "mine.sass").write_text(
        "SHR.U32 R1, R0, 15; LOP.XOR R0, R0, R1; IMUL R0, R0, 0x2c1b3c6d; SHR.U32 R1, R0, 12;"
        "LOP.XOR R0, R0, R1; IMUL R0, R0, 0x297a2d39; IADD R0, R0, 7;"
    )
    task = Task(mixed, [U32()], [U32()], name="<script>x</script>")
    report = train(task, start=tmp_path / "mine.sass", evaluations=60_000, proof_seconds=0)
    assert report.authors == ["user"] * 5 + ["solver"]
    assert [x["sass"].count(";") - 1 for x in report.found] == [7, 6]
    assert all(map(len, report.hashes.values())) and report.hardware["device"] == report.device
    page = (report.folder / "report.html").read_text()
    assert "<script>" not in page and page.count("data:image/png") == 2
    assert report.credited in html.unescape(page) and "tested" in page
    assert all((report.folder / name).exists() for name in ("best.cuh", "best_triton.py"))

    (tmp_path / "mine.sass").write_text(
        "SHR.U32 R1, R0, 15; LOP.XOR R0, R0, R1; IMUL R0, R0, 0x2c1b3c6d;"
    )
    report = train(
        task, start=tmp_path / "mine.sass", evaluations=10**6, first=True, proof_seconds=0
    )
    assert report.authors[:3] == ["user"] * 3 and report.solved


def test_measured_costs_change_the_choice(train, tmp_path):
    COSTS.write_json(tmp_path / "costs.json", {"arch": 75, "costs": {"IADD": 50, "SHL": 50}})
    options = {"agent": "enumerate", "evaluations": 10**5, "first": True}
    report = train(word(lambda x: x + x), costs=tmp_path / "costs.json", **options)
    assert (report.settings.arch, report.sass.split()[0] in ("IADD", "SHL")) == (75, False)


def test_an_edited_grammar_binds_the_finisher_and_the_policy_says_that_it_does_not_fit(
    train, tmp_path
):
    edited = GRAMMAR.read_text().replace("REGISTER | ZERO | IMMEDIATE", "REGISTER")
    (tmp_path / "plain.lark").write_text(edited)
    task = word(lambda x: x * 3)
    report = train(task, grammar=tmp_path / "plain.lark", evaluations=10**6, first=True)
    assert report.sass.startswith("IADD3 R1, R0, R0, R0;")
    assert "does not fit the grammar" in report.notes[0] and report.notes[0] in str(report)


PLUG_INS = """
scores, outcomes = [], []

def guess(search):
    texts = ["NOPE", None, "FADD R1, R0, R0;", "MOV R1, R0;"]
    while search.goes_on():
        scores.extend(search.score([*texts, "SHR.U32 R1, R0, 1; LOP.XOR R2, R1, R0;"]))

class Broken:
    def __init__(self, search):
        1 / 0

def short(outcome):
    outcomes.append(outcome)
    return -len(outcome.program)
"""


@pytest.mark.long
def test_an_agent_and_a_reward_from_outside_the_package(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "my_research", raising=False)
    Path("my_research.py").write_text(PLUG_INS)
    report = train(GRAY, agent="my_research:guess", evaluations=7)
    mine = sys.modules["my_research"]
    assert (report.solved, report.evaluations, set(report.authors)) == (
        True,
        7,
        {"my_research:guess"},
    )
    assert mine.scores[:3] == [0, 0, 0] and mine.scores[3] < mine.scores[4] == 1 > mine.scores[9]

    report = train(HARD, reward="my_research:short", without=["finisher"], evaluations=256)
    curve = checkpoint.load(report.folder)[0].curve
    assert mine.outcomes and curve[0][2] < -1

    for options, cause in [
        ({"agent": "my_research.py:Broken"}, r"ZeroDivisionError.*my_research\.py, line 11"),
        ({"agent": "my_research:scores"}, "no function or class"),
        ({"agent": "nowhere:f"}, "No module named"),
        ({"reward": lambda _: math.nan, "without": ["finisher"]}, "not a finite number"),
    ]:
        with pytest.raises(ValueError, match=cause):
            train(HARD, evaluations=9, **options)
