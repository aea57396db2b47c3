import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_for_sb3

from ptxgym.envs import F32, U32, BF16x2, F16x2, SynthesisBatch, Task
from ptxgym.envs.elementwise.probes import make_probes
from ptxgym.envs.elementwise.scorer import Scorer
from ptxgym.grammar import TABLE, Instruction, Kind, Language, lower
from ptxgym.grammar.language import GRAMMAR
from ptxgym.grammar.mask import LENGTH, REGISTERS_SET

EVERY_KIND = Task(lambda *x: x[0], [U32(), F32(-9, 9), F16x2(), BF16x2()], [U32()])


@pytest.fixture
def make(device):
    def make(task="clear-lowest-one", **options):
        return gymnasium.make(
            "ptxgym.envs:Synthesis-v1", task=task, device=device, **options
        ).unwrapped

    return make


def play(env, tokens):
    env.reset(seed=0)
    steps = []
    for token in tokens.split():
        assert env.action_masks()[env.tokens.index(token)], token
        steps.append(env.step(env.tokens.index(token)))
    return sum(step[1] for step in steps), steps[-1]


def allowed(env):
    return {token for token, on in zip(env.tokens, env.action_masks(), strict=True) if on}


def wander(env, seed):
    rng, steps = np.random.default_rng(seed), [env.reset(seed=seed)]
    while len(steps) == 1 or not steps[-1][2]:
        steps.append(env.step(rng.choice(np.flatnonzero(env.action_masks()))))
    return steps


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["floor-average", "sigmoid", "u8x4-to-f16"])
def test_both_checkers_pass(make, task):
    check_env(make(task))
    check_for_sb3(make(task))


def test_a_seed_reproduces_an_episode(make):
    env = make("floor-average")
    first, other, again = wander(env, 3), wander(env, 4), wander(make("floor-average"), 3)
    np.testing.assert_equal(first, again)
    np.testing.assert_equal(first, wander(env, 3))
    assert not np.array_equal(first[0][0]["bits"], other[0][0]["bits"])


def test_reward_rises_with_closeness_and_then_with_speed(make):
    env = make()
    episodes = ["END", "BREV END", "IADD R0 -1 END", "IADD R0 -1 LOP.AND R1 R0"]
    episodes.insert(3, "IMAD -1 1 LOP.AND R1 R0")
    returns = [play(env, tokens)[0] for tokens in episodes]
    assert returns == sorted(set(returns))
    assert returns[0] == 0 and returns[2] < 1 < returns[3]
    assert play(env, "POPC IADD R0 -1 LOP.AND R2 R0")[0] == pytest.approx(returns[-1])


def test_giving_up_never_beats_trying(make):
    env = make(EVERY_KIND)
    for seed in range(10):
        for observation, reward, *_ in wander(env, seed)[1:]:
            assert reward >= 0
            assert observation in env.observation_space


def test_a_forbidden_token_ends_the_episode(make):
    env = make()
    for action in (env.tokens.index("R9"), 10**6, -1):
        env.reset()
        assert env.step(action)[1:3] == (0, True)
        assert allowed(env) == {"END"}


def test_any_immediate_can_be_spelled_and_render_shows_it(make):
    env = make(Task(lambda x: x ^ np.uint32(0xDEADBEEF), [U32()], [U32()]))
    _, (observation, *_, info) = play(env, "LOP3.LUT R0 0x _d _e _a _d _b _e _e _f RZ _3 _c")
    assert info["is_success"]
    assert "LOP3.LUT R1, R0, 0xdeadbeef, RZ, 0x3c;\nRET R1;" in env.render()
    np.testing.assert_array_equal(observation["bits"][32:64], observation["targets"][:32])


def test_the_mask_follows_values_kinds_bans_and_architecture(make):
    env = make("exp2-without-sfu")
    env.reset()
    assert {"FFMA", "SHL"} <= allowed(env)
    assert not {"MUFU.EX2", "IADD", "SEL", "HADD2", "@", "R0"} & allowed(env)
    play(env, "FSETP.LT R0 RZ SHL 1 IADD")
    assert {"R1", "1"} <= allowed(env)
    assert not {"R0", "R2", "1.0", "P0"} & allowed(env)
    for arch, expected in (
        ("sm_70", set()),
        (75, {"MUFU.TANH"}),
        ("sm_80", {"MUFU.TANH", "HFMA2.BF16"}),
    ):
        env = make(EVERY_KIND, arch=arch)
        env.reset()
        assert allowed(env) & {"MUFU.TANH", "HFMA2.BF16", "HSUB2.BF16"} == expected


def test_editing_the_grammar_changes_the_environment(make, tmp_path):
    edited = (
        GRAMMAR.read_text().replace("| BINARY ", '| ("IADD" | "LOP.AND") ').replace(" | ZERO", "")
    )
    (tmp_path / "mine.lark").write_text(edited)
    env = make(grammar=tmp_path / "mine.lark")
    play(env, "IADD")
    assert "RZ" not in allowed(env)
    env.reset()
    assert allowed(env) & {"IADD", "ISUB", "POPC"} == {"IADD", "POPC"}
    assert play(env, "IADD R0 -1 LOP.AND R1 R0")[1][4]["is_success"]


def test_an_added_row_and_a_reward_of_ones_own(make):
    row = Instruction(
        "BLSR", Kind.WORD, (Kind.WORD,), 3, "sub.u32 %t0, $a, 1; and.b32 $d, $a, %t0;"
    )
    env = make(
        instructions=[row], reward=lambda outcome: 100 * outcome.right - len(outcome.program)
    )
    assert play(env, "BLSR")[0] == 99
    assert play(env, "MOV END")[0] == -1


def test_a_program_that_fits_only_the_probes_is_not_right_and_its_counterexample_joins_them(make):
    env = make(Task(lambda x: np.where(x == 0x55555555, 0, x), [U32()], [U32()]))
    assert not play(env, "MOV END")[1][4]["is_success"]
    assert 0x55555555 in env.reset()[0]["bits"][:32]


def test_scoring_every_episode_catches_what_the_screen_misses(make):
    task = Task(lambda x: np.where(x == 54321, 0, x), [U32(0, 10**6)], [U32()])
    assert play(make(task), "MOV")[0] > 2
    env = make(task, score_every_episode=True)
    assert play(env, "MOV")[0] < 1
    assert 54321 in env.reset()[0]["bits"][:32]
    env.close()


def test_a_comparisons_ones_are_not_taken_for_1(device):
    program = Language().parse("ISET.LT.U32 R1, 4, R0; ISET.NE R2, 1, R1;")
    ptx, x, y = lower(program, 1, 1), np.arange(9, dtype=np.uint32), np.zeros(9, np.uint32)
    device.load(ptx).kernel("apply")(x, y, 9, grid=1, block=32)
    assert y.tolist() == [2**32 - 1] * 9 and " set." not in ptx


@pytest.mark.long
def test_the_screen_computes_what_the_lowered_program_does(device):
    """Both forms of the screen, on every instruction; and dropping dead code changes nothing."""
    scorer = Scorer(
        Task(lambda *x: x[0] * 77777 + 5, EVERY_KIND.inputs, [U32()]), device=device, table=TABLE
    )
    batch, rng = SynthesisBatch(scorer, 60), np.random.default_rng(0)
    while (masks := batch.action_masks())[:, 1:].any():
        batch.step(
            np.argmax(masks * (rng.random(masks.shape) + (np.arange(masks.shape[1]) > 0)), 1)
        )
    seen = set()
    for index in range(batch.count):
        rows = np.arange(4, batch.cursors[index, REGISTERS_SET])
        code = batch.codes[index, : batch.cursors[index, LENGTH]]
        program = scorer.program(scorer.candidate(code, rows))
        seen |= {statement.instruction for statement in program.statements}
        outputs = np.zeros((len(rows), 32), np.uint32)
        kernel = device.load(lower(program, 4, len(rows))).kernel("apply")
        kernel(*scorer.probes.inputs, *outputs, 32, grid=1, block=32)
        np.testing.assert_array_equal(batch.values[index, rows], outputs, str(program))
        fixed = Task(lambda *_, last=outputs[-1]: last, EVERY_KIND.inputs, [U32()])
        probes = make_probes(fixed, scorer.probes.inputs)
        _, passed = scorer.screen.run(
            code[None], np.array([len(code)]), np.array([[[4, rows[-1]]]]), probes
        )
        assert passed.item() == 2**32 - 1
    assert len(seen) > 0.9 * len([row for row in TABLE if row.arch <= device.arch])
