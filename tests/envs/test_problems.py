"""KernelBench's files as tasks. KERNELBENCH=CHECKOUT also loads its first two levels."""

import os
from pathlib import Path

import numpy as np
import pytest

from ptxgym.envs import KERNELS, TaskError, load_problem
from support.answers import SOFTMAX, SOFTMAX_PROBLEM
from support.kernels import PROBLEM

CONVOLUTION = """import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, channels, groups, kernel_size):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel_size, stride=2)
        self.norm, self.drop = nn.GroupNorm(groups, channels), nn.Dropout()

    def forward(self, x):
        return self.drop(self.norm(self.conv(x)))

batch_size, channels, groups, kernel_size = 128, 64, 8, 3
height = width = 512

def get_inputs():
    return [torch.rand(batch_size, channels, height, width)]

def get_init_inputs():
    return [channels, groups, kernel_size]
"""


@pytest.fixture
def loaded(tmp_path):
    def load(text):
        (tmp_path / "problem.py").write_text(text)
        return load_problem(tmp_path / "problem.py")

    return load


def test_weights_are_further_inputs_with_random_values(loaded):
    problem = loaded(SOFTMAX_PROBLEM)
    assert problem.inputs == {"x": "batch_size width", "gain": "width", "bias": "width"}
    assert problem.sizes == {"batch_size": 4096, "width": 2048}
    x, gain, bias = inputs = problem.draw(np.random.default_rng(1), sizes := problem.smaller[0])
    assert gain.std() > 0.5 < bias.std() and x.min() < 0
    powers = np.exp(x.astype(float))
    expected = powers / powers.sum(1, keepdims=True) * gain + bias
    np.testing.assert_allclose(problem.expected(inputs, sizes)[0], expected, rtol=1e-9)


def test_an_answer_that_leaves_out_the_weights_is_wrong(loaded, judge):
    problem = loaded(SOFTMAX_PROBLEM)
    assert judge(problem, SOFTMAX).reason == ""
    for part in (" * gain[j]", " + bias[j]", " - peak"):
        assert "should be" in judge(problem, SOFTMAX.replace(part, "")).reason, part


def test_an_answer_that_needs_round_sizes_is_wrong(loaded, judge):
    whole_warps = SOFTMAX.replace("j < n;", "j < n / 32 * 32;")
    assert judge(loaded(SOFTMAX_PROBLEM), whole_warps).status == "wrong"


def test_only_the_results_that_follow_from_an_overflow_do_not_count(loaded):
    problem = loaded(SOFTMAX_PROBLEM.replace("softmax(1) * self.gain + self.bias", "cumprod(1)"))
    sizes, rng = problem.smaller[0], np.random.default_rng(0)

    def is_refused(first, lost):
        inputs = problem.draw(rng, sizes)
        inputs[0][0, 1:4] = first
        with np.errstate(over="ignore"):
            (got := inputs[0].cumprod(1))[lost] = np.inf
        comparison = problem.comparison(inputs, sizes, problem.tolerance_at(sizes), rng)
        return comparison.wrong(0, got).any()

    overflowing = 1e30, 1e30, 1e-30
    assert is_refused((1, 1, 1), np.s_[0, 3:]) and not is_refused(overflowing, np.s_[0, 3:])
    assert is_refused(overflowing, np.s_[0, 0]) and is_refused(overflowing, np.s_[1, 3:])


def test_sizes_shrink_together_and_keep_the_models_structure(loaded):
    problem = loaded(CONVOLUTION)
    assert len(problem.smaller) >= 2 and "kernel_size" not in problem.sizes
    assert problem.smaller[0]["height"] % 2 and problem.smaller[0]["batch_size"] % 2
    for sizes in problem.smaller:
        batch, channels, height, width = problem.shape("x", sizes)
        assert problem.elements(sizes) < 1 << 18
        assert problem.shape("conv_weight", sizes) == (channels, channels, 3, 3)
        assert problem.shape("out", sizes) == (batch, channels, (height - 1) // 2, (width - 1) // 2)


def test_sizes_without_names_are_varied_too(loaded):
    problem = loaded(PROBLEM)
    assert problem.shape("x", problem.sizes) == (5, 33)
    assert len({problem.shape("norm_weight", x) for x in problem.smaller}) >= 2


def test_the_prompt_has_the_problem_the_arrays_and_the_comments(loaded):
    prompt = loaded(SOFTMAX_PROBLEM).describe()
    assert SOFTMAX_PROBLEM in prompt and "const float gain[width];" in prompt
    assert "float out[batch_size][width];" in prompt and "width = 2048" in prompt
    assert ">>>(x, gain, bias, out, batch_size, width)" in prompt and "// scratch:" in prompt
    prompt = KERNELS["stencil-3"].describe()
    assert "the sum of three neighbours" in prompt and "float y[n];" in prompt


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x.softmax(1) *", "x.softmax(7) *", "IndexError.*Dimension out of range"),
        ("x.softmax(1) *", "torch.rand_like(x) *", "its results are random"),
        ("x.softmax(1) * self.gain + self.bias", "x * 0", "a constant would be right"),
        ("class Model", "class Other", "Model"),
        ("import torch", "import", "SyntaxError"),
    ],
)
def test_a_problem_that_cannot_be_scored_is_refused(loaded, old, new, cause):
    with pytest.raises(TaskError, match=cause):
        loaded(SOFTMAX_PROBLEM.replace(old, new))


@pytest.mark.long
@pytest.mark.skipif("KERNELBENCH" not in os.environ, reason="needs a checkout of KernelBench")
@pytest.mark.parametrize(("level", "least"), [(1, 85), (2, 70)])
def test_kernelbench_loads(level, least):
    count = 0
    for path in sorted(Path(os.environ["KERNELBENCH"]).glob(f"**/level{level}/*.py")):
        try:
            problem = load_problem(path)
        except TaskError as error:
            print(error)
            continue
        count += 1
        assert problem.smaller[1:] and any(x % 2 for x in problem.smaller[0].values())
        assert "// launch:" in problem.describe()
    print(f"{count} of level {level} load")
    assert count >= least
