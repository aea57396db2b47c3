"""What was stored before the instruction table grew."""

import numpy as np
import torch

from ptxgym import agents
from ptxgym.agents.learned.episodes import Episodes
from ptxgym.agents.learned.network import SHIPPED, Policy, load_policy
from ptxgym.agents.train import checkpoint
from ptxgym.envs import Scorer
from ptxgym.grammar import TABLE, Instruction, Kind

NEW = Instruction("IMADE.UP", Kind.WORD, (Kind.WORD, Kind.WORD), 2, "sad.u32 $d, $a, $b, 0;")


def third_choice(scorer):
    """The policy's odds for the first token of a second statement."""
    load_policy(SHIPPED, policy := Policy(scorer.words), scorer)
    inputs = np.random.default_rng(0).integers(2**32, size=(1, 1, 32), dtype=np.uint32)
    episodes = Episodes(scorer, inputs, inputs[:, 0] & inputs[:, 0] - 1, np.array([3]))
    for text in ("IADD", "R0", "-1"):
        episodes.step(np.array([0]), np.array([[x.text for x in scorer.words].index(text)]))
    with torch.no_grad():
        return policy(episodes.observe()[1])[0][0].exp().numpy()


def test_a_policy_keeps_its_odds_and_can_choose_a_new_instruction():
    before = third_choice(Scorer("abs", device="cpu"))
    *after, new = third_choice(Scorer("abs", device="cpu", instructions=[NEW]))
    assert new > 0 and before.max() > 0.1
    np.testing.assert_allclose(after / np.sum(after), before, atol=1e-6)


def test_a_run_goes_on_with_the_table_that_it_began_with(tmp_path, monkeypatch):
    options = {"out": tmp_path, "device": "cpu", "evaluations": 100, "proof_seconds": 0}
    before = agents.train("next-same-popcount", **options)
    monkeypatch.setattr(checkpoint, "TABLE", (*TABLE, NEW))
    assert (
        agents.train("next-same-popcount", resume=True, **options).evaluations > before.evaluations
    )
