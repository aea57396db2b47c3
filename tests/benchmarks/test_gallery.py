import re

import pytest

from ptxgym.benchmarks.gallery import gallery
from ptxgym.benchmarks.peers.experts import EXPERTS
from ptxgym.envs import Verifier
from ptxgym.envs.checking import verifier
from ptxgym.runtime.isolated import Isolated


@pytest.fixture(scope="module")
def worker(device):
    yield (shared := Isolated(device.location))
    shared.close()


@pytest.mark.parametrize("task", gallery())
def test_a_gallery_program_is_still_right(device, worker, monkeypatch, task):
    """The edge cases and the proof are those of a full check, and the fresh inputs are fewer."""
    monkeypatch.setattr(verifier, "FRESH_INPUTS", 1 << 15)
    monkeypatch.setattr(verifier, "SMALL_DOMAIN", 0)
    entry, checker = gallery()[task], Verifier(task, device, proof_seconds=60)
    checker.worker, proved = worker, entry["evidence"] == "proved"
    verdict = checker.check(entry["sass"], prove=proved)
    assert verdict.right, str(verdict)
    assert not proved or verdict.evidence.level == "proved" or "installed" in str(verdict)
    assert re.fullmatch(
        rf"ptxgym train {task} .*--evaluations \d+ --seed {entry['seed']}", entry["command"]
    )
    assert task not in EXPERTS or checker.check(EXPERTS[task]).right
