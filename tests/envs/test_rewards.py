"""The reward's slope, and the ways to ask for it: `score`, the environment and the command."""

import json

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from ptxgym import envs
from ptxgym.cli import main
from ptxgym.envs.rewards.pool import Pool
from support.answers import DOUBLE, LARGE_DOUBLE, SOFTMAX, SOFTMAX_PROBLEM, doubling

WRONG = doubling("y[i] = x[i];")
ONE_THREAD = doubling("for (int j = 0; j < n; j++) y[j] = 2 * x[j];", launch="1, 1")
SCATTERED = doubling("int j = i < n / 64 * 64 ? i % 64 * (n / 64) + i / 64 : i; y[j] = 2 * x[j];")
BANKS = """// launch: twice<<<(n + 255) / 256, 256>>>(x, y, n)
__global__ void twice(const float* x, float* y, int n) {
    __shared__ volatile float own[256 * 33];
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i >= n) return;
    float v = x[i];
    for (int k = 0; k < 8; k++) { own[threadIdx.x * STRIDE] = v; v = own[threadIdx.x * STRIDE]; }
    y[i] = 2 * v;
}"""


@pytest.mark.parametrize(
    ("slow", "fast"),
    [
        (ONE_THREAD, doubling(launch="n, 1")),
        (doubling(launch="n, 1"), doubling()),
        (SCATTERED, doubling()),
        (BANKS.replace("STRIDE", "32"), BANKS.replace("STRIDE", "33")),
    ],
    ids=["one thread", "idle lanes", "sectors", "bank conflicts"],
)
def test_a_kernel_that_wastes_the_gpu_is_estimated_to_be_slower(judge, slow, fast):
    if judge.device.is_gpu:
        pytest.skip("a GPU measures, and does not estimate")
    first, second = judge(LARGE_DOUBLE, slow), judge(LARGE_DOUBLE, fast)
    assert 1 < first.reward < second.reward
    assert first.speed.seconds > 2 * second.speed.seconds
    assert "an estimate of" in str(first) and first.as_json()["speed"]["is_estimate"]


def test_a_gpu_measures_beside_pytorch_and_our_compiler(gpu, tmp_path):
    (path := tmp_path / "problem.py").write_text(SOFTMAX_PROBLEM)
    only_small = SOFTMAX.replace("+ bias[j]", "+ (n * gridDim.x > 1 << 22 ? 0 : bias[j])")
    right, wrong = envs.score(path, [SOFTMAX, only_small], gpu)
    assert not right.speed.is_estimate and right.speed.device == gpu.name
    assert set(right.speed.peers) == {"eager PyTorch", "our compiler"}
    assert wrong.status == "wrong" and "'batch_size': 4096, 'width': 2048" in wrong.reason


def test_score_takes_every_kind_of_task(tmp_path):
    verdicts = envs.score(DOUBLE, [doubling(), "no", WRONG, doubling()], "cpu")
    assert [x.status for x in verdicts] == ["right", "unusable", "wrong", "right"]
    (path := tmp_path / "problem.py").write_text(SOFTMAX_PROBLEM)
    assert envs.score(path, [SOFTMAX], "cpu")[0].reward > 1
    (elementwise,) = envs.score("abs", ["So:\n```\nIABS R1, R0; RET R1;\n```"], "cpu")
    assert elementwise.reward == 1
    with pytest.raises(TypeError, match="an answer is a text, not NoneType"):
        envs.score(DOUBLE, [None], "cpu")


def test_a_pool_keeps_its_workers(judge):
    pool, worker = Pool([judge]), judge.verifier.worker
    pool.verdicts([DOUBLE], [WRONG])
    before = worker.workers_started
    pool.verdicts([DOUBLE] * 3, [doubling(), doubling("y[i + n] = 0;"), doubling("z;")])
    # A GPU clears an answer's memory only with its process.
    assert worker.workers_started - before == (2 if judge.device.is_gpu else 0)


def test_an_episode_gives_feedback_and_returns_its_best_reward():
    with gymnasium.make("ptxgym.envs:KernelChat-v0", task=DOUBLE, device="cpu") as env:
        prompt, _ = env.reset(seed=0)
        steps = [env.step(x) for x in ("é", WRONG, doubling(), ONE_THREAD)]
        texts, rewards, ends, _, infos = zip(*steps, strict=True)
        assert prompt == DOUBLE.describe() and all(x in env.observation_space for x in texts)
        assert "no kernel" in texts[0] and "should be" in texts[1] and "estimate" in texts[2]
        assert ends == (False, False, False, True) and rewards[3] == 0
        assert sum(rewards) == pytest.approx(infos[2]["reward"]) and infos[2]["reward"] > 1
        assert "T[j, i]" in env.reset(options={"task": "transpose"})[0]


@pytest.mark.long
def test_the_environment_passes_gymnasiums_checks():
    with gymnasium.make("ptxgym.envs:KernelChat-v0", device="cpu") as env:
        check_env(env.unwrapped)
        assert env.unwrapped.step(env.action_space.sample())[4]["status"] == "unusable"


def test_the_command_checks_an_answer_to_a_problem(tmp_path, capsys):
    (problem := tmp_path / "problem.py").write_text(SOFTMAX_PROBLEM)

    def check(text, *options):
        (answer := tmp_path / "answer.cu").write_text(text)
        status = main(["check", str(problem), str(answer), "--device", "cpu", *options])
        return status, "".join(capsys.readouterr())

    status, printed = check(SOFTMAX, "--json")
    assert status == 0 and json.loads(printed)["reward"] > 1
    status, printed = check(SOFTMAX.replace("+ bias[j]", ""))
    assert status == 1 and "should be" in printed
    status, printed = check(SOFTMAX.replace("// launch", "//"))
    assert status == 2 and "answer.cu: no comment says how to launch it" in printed
    status, printed = check(SOFTMAX, "--atol", "0")
    assert status == 2 and "as it stands" in printed
