"""Plans for an H100 keep their kernels, and assemble.

After a wanted change, run this file with PYTHONPATH=tests.
"""

import json
import math
import re
from pathlib import Path

import pytest
import torch

from ptxgym.runtime import toolchain
from support import h100

EXPECTED = Path(__file__).parents[1] / "fixtures" / "h100_plans.json"


def summary(kernels):
    """For each launch: what its kernels run on, and the bytes that they move."""
    units = (
        re.findall(r"(?:^|beside )(?:\w+ by )?(wgmma and TMA|\w+)", x.schedule) for x in kernels
    )
    return [f"{' + '.join(x)}: {y.bytes_moved}" for x, y in zip(units, kernels, strict=True)]


@pytest.mark.parametrize("name", h100.PLANS)
def test_a_plan_keeps_its_kernels_and_assembles(name):
    kernels = h100.PLANS[name]()
    assert summary(kernels) == json.loads(EXPECTED.read_text())[name]
    if toolchain.find_tool("ptxas"):
        assert all(toolchain.assemble(x, "90a") for x in {x.ptx for x in kernels})


@pytest.mark.parametrize(("channels", "takes_tma"), [(3, False), (8, False), (256, True)])
def test_the_rule_keeps_a_convolution_of_few_channels_off_tma(channels, takes_tma):
    """There its steps are shorter than a line, and it is several times slower."""
    shapes = (64, channels, 56, 56), (128, channels, 3, 3)
    inputs = [torch.empty(x).bfloat16().to(memory_format=torch.channels_last) for x in shapes]
    kernels = h100.kernels_of(torch.nn.functional.conv2d, inputs, agent="rule")
    assert ("TMA" in kernels[-1].schedule) == takes_tma


@pytest.mark.parametrize("channels", [72, 144, 160, 288, 576])
def test_the_parts_of_a_column_sum_leave_no_wave_nearly_empty(channels):
    x = torch.empty(64 * 56 * 56, channels, dtype=torch.bfloat16)
    first, _ = h100.kernels_of(lambda x: x.sum(0), [x], agent="rule")
    each = first.grid / h100.H100.multiprocessors
    assert each / math.ceil(each) > 0.8


if __name__ == "__main__":
    plans = {name: summary(compile()) for name, compile in h100.PLANS.items()}
    EXPECTED.write_text(json.dumps(plans, indent=1) + "\n")
