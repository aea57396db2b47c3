from contextlib import closing

import pytest

from ptxgym.envs.rewards.judge import Judge


@pytest.fixture(scope="session")
def judge(device):
    """Its workers serve one test after another, as they serve a trainer's answers."""
    with closing(Judge(device.location)) as judge:
        yield judge
