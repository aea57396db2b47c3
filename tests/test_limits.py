import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRESS = "ptxgym: checking, which may take twice --proof-seconds\n"


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path):
    from support.oversized import CASES

    done = subprocess.run(
        [sys.executable, "-m", "support.oversized", tmp_path],
        cwd=Path(__file__).parent,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for (name, *_, cause), line in zip(CASES, done.stdout.splitlines(), strict=True):
        status, _, said = json.loads(line)
        said = said.removeprefix(PROGRESS)  # which a busy machine has the time to print
        assert (status, said.count("\n")) == (2, 1) and cause in said, (name, said)
