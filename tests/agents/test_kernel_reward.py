"""The reward function, called as TRL calls it. `make grpo` runs it in TRL itself."""

import pytest

from ptxgym.agents import KernelReward
from support.answers import DOUBLE, SOFTMAX, SOFTMAX_PROBLEM, doubling

ADD = """// launch: add<<<(n + 255) / 256, 256>>>(x, y, z, n)
__global__ void add(const float* x, const float* y, float* z, int n) {
    int i = blockIdx.x * 256 + threadIdx.x;
    if (i < n) z[i] = x[i] + y[i];
}"""


def test_it_takes_texts_or_conversations_and_a_column_of_tasks():
    completions = [[{"role": "assistant", "content": ADD}], ADD.replace("] + y", "] - y"), ADD]
    with KernelReward(device="cpu", workers=1) as reward:
        more = {"prompts": ["?"] * 3, "completion_ids": [[1]] * 3, "trainer_state": None}
        rewards = reward(completions=completions, task=["vector-add"] * 2 + ["matmul"], **more)
        assert rewards[0] > 1 and rewards[1:] == [0.1, 0]
        assert reward.__name__ == "kernel_reward"
        with pytest.raises(ValueError, match="a column `task`"):
            reward(completions=completions)
    with pytest.raises(ValueError, match="workers must be a positive"):
        KernelReward(workers=0)


@pytest.mark.long
def test_ray_gives_the_same_rewards_and_replaces_a_lost_actor(tmp_path):
    ray = pytest.importorskip("ray")
    (path := tmp_path / "problem.py").write_text(SOFTMAX_PROBLEM)
    tasks = [DOUBLE, DOUBLE, str(path), "vector-add"]
    completions = [doubling(), doubling(""), SOFTMAX, "no"]
    with KernelReward(device="cpu", workers=1) as reward:
        expected = reward(completions, tasks)
    assert min(expected[0], expected[2]) > 1
    with KernelReward(device="cpu", workers=2, ray="local") as reward:
        assert reward(completions, tasks) == expected
        for judge in reward._pool.judges:
            ray.kill(judge._actor)
        assert reward(completions, tasks) == expected
    assert not ray.is_initialized()
