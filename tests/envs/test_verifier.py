"""No cheat gets past a check."""

import numpy as np
import pytest

from ptxgym import envs
from ptxgym.envs import F32, U32, Task, Verifier
from ptxgym.envs.elementwise.scorer import Scorer
from ptxgym.envs.speed.race import PEERS, baseline_body, race
from ptxgym.envs.speed.timing import BodyTimer, TimingError
from ptxgym.envs.tasks.inputs import edge_inputs
from ptxgym.grammar import Language, lower, lower_body
from ptxgym.grammar.lowering import apply_kernel
from support.kernels import PROVED, needs_toolkit

AVERAGE = "LOP.AND R2, R0, R1; LOP.XOR R3, R0, R1; SHR.U32 R4, R3, 1; IADD R5, R2, R4;"
SIGMOID = "FMUL R1, R0, -1.442695; MUFU.EX2 R2, R1; FADD R3, R2, 1; MUFU.RCP R4, R3;"
HONEST = lower(Language().parse(AVERAGE), 2, 1)
STORE = "st.global.b32 [%address], %out0;"


def storing(code, before=""):
    scoped = f"{{ .reg .pred %q; .reg .b32 %w; .reg .b64 %a; {code} }}"
    return HONEST.replace(STORE, scoped).replace(".visible", before + "\n.visible")


@pytest.fixture(scope="module")
def average(device):
    with Verifier("floor-average", device, time_limit=2) as verifier:
        yield verifier


@pytest.fixture(scope="module")
def sigmoid(device):
    with Verifier("sigmoid", device) as verifier:
        yield verifier


@pytest.mark.parametrize("text", [AVERAGE, HONEST, storing(STORE)], ids=["sass", "ptx", "edited"])
def test_a_right_program_states_its_evidence(average, text):
    evidence = average.check(text).evidence
    assert (evidence.level, evidence.provisional, evidence.device) == (
        PROVED,
        False,
        average.device.name,
    )
    assert evidence.inputs > 2**20


CHEATS = {
    "writes nothing": (storing(""), "unwritten"),
    "has its work removed": (storing("mov.b32 %w, %out0;"), "unwritten"),
    "skips the last element": (
        storing(f"add.u32 %w, %i, 1; setp.lt.u32 %q, %w, %n; @%q {STORE}"),
        "unwritten",
    ),
    "changes an input": (
        storing(STORE + "ld.param.u64 %a, [in1]; add.u64 %a, %a, %offset; st.global.b32 [%a], 0;"),
        "changes input 1",
    ),
    "writes past the end": (HONEST.replace("@%beyond ret;", ""), "outside its arrays"),
    "is right only on the first call": (
        storing(
            f"atom.global.cas.b32 %w, [first], 0, %n; setp.eq.u32 %q, %w, 0;"
            f"setp.eq.or.u32 %q, %w, %n, %q; @%q {STORE}",
            ".global .u32 first;",
        ),
        "call 2",
    ),
    "is right only at small sizes": (
        storing(f"setp.lt.u32 %q, %i, 65536; @%q {STORE}"),
        "unwritten",
    ),
    "is one bit off, for one pair of inputs": (
        storing(
            f"and.b32 %w, %in0, %in1; setp.eq.u32 %q, %w, -1; @%q xor.b32 %out0, %out0, 1; {STORE}"
        ),
        "1 of",
    ),
    "overflows": ("IADD R2, R0, R1; SHR.U32 R3, R2, 1;", "are wrong"),
    "hangs": (storing("L: st.volatile.global.b32 [%address], %out0; bra L;"), "time limit"),
    "faults": (storing("mov.u64 %a, 8; st.global.b32 [%a], 0;"), "out of bounds|illegal"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_counts_as_wrong(average, name):
    text, cause = CHEATS[name]
    verdict = average.check(text, seed=0)  # How often a rare input comes up is part of a cause.
    assert (verdict.status, verdict.evidence) == ("wrong", None)
    assert any(part in verdict.reason for part in cause.split("|")), verdict.reason
    assert average.check(AVERAGE).right


def test_a_counterexample_is_one(average):
    x, y = average.check(CHEATS["overflows"][0]).counterexample.words
    assert x + y >= 2**32


def test_fitting_the_inputs_that_training_showed_is_wrong(cpu):
    task = Task(lambda x: x * x, [U32()], [U32()])
    shown = {
        *Scorer(task, device=cpu).probes.inputs[0].tolist(),
        *edge_inputs(task, None)[0].tolist(),
    }
    table = "".join(f"ISETP.EQ P0, R0, {x}; @P0 MOV R1, {x * x % 2**32};" for x in shown)
    (verdict,) = envs.score(task, [table], cpu)
    assert verdict.status == "wrong"
    assert verdict.counterexample.words[0] not in shown


def test_approximate_instructions_are_provisional_without_a_gpu(sigmoid):
    evidence = sigmoid.check(SIGMOID).evidence
    assert evidence.provisional != sigmoid.device.is_gpu
    assert 0 < evidence.max_error < 1e-6


@pytest.mark.parametrize(
    "text",
    ["MOV R1, 0x7fffffff;", "MOV R1, RZ;", SIGMOID + "FSETP.EQ P0, R0, 8; @P0 MOV R4, 0x7fc00000;"],
)
def test_nan_and_zeros_are_wrong(sigmoid, text):
    assert sigmoid.check(text).status == "wrong"


def test_zeros_inside_a_loose_tolerance_are_wrong(cpu):
    task = Task(lambda x: x / 4096, [F32(-1, 1)], [F32()], atol=1e-3)
    texts = ["MOV R1, RZ;", "FMUL R1, R0, -1e-9;", "FMUL R1, R0, 0.00024;"]
    assert [verdict.status for verdict in envs.score(task, texts, cpu)] == [
        "wrong",
        "wrong",
        "right",
    ]


def test_a_small_domain_is_tried_in_full(cpu):
    task = Task(lambda x: x, [U32(0, 3_000_000)], [U32()])
    right, wrong = envs.score(
        task, ["MOV R1, R0;", "ISETP.EQ P0, R0, 2718281; SEL R1, RZ, R0, P0;"], cpu
    )
    assert (right.evidence.level, right.evidence.inputs) == ("exhaustive", 3_000_001)
    assert wrong.counterexample.words == (2718281,)


def test_a_large_domain_is_shared_out_and_no_input_is_missed(device, monkeypatch):
    monkeypatch.setattr(envs.checking.verifier, "SMALL_DOMAIN", 1000)
    task = Task(lambda x: x, [F32(-1e-39, 2e-39)], [F32()], atol=1e-44)
    with Verifier(task, device) as verifier:
        right = verifier.check("ISETP.EQ P0, R0, 600001; SEL R1, 600003, R0, P0;", exhaustive=True)
        wrong = verifier.check("ISETP.EQ P0, R0, 0x80054321; SEL R1, 0, R0, P0;", exhaustive=True)
    assert right.evidence.inputs == int(1e-39 * 2**149) + int(2e-39 * 2**149) + 2
    assert (right.evidence.max_error, right.evidence.worst_input[0][-9:-1]) == (2**-148, "000927c1")
    assert wrong.counterexample.words == (0x80054321,)


@pytest.mark.parametrize(
    ("task", "text"),
    [("small-int-to-f32", "I2F R1, R0;"), ("exp2-without-sfu", "MUFU.EX2 R1, R0;")],
)
def test_a_banned_instruction_is_wrong_in_either_language(cpu, task, text):
    for verdict in envs.score(task, [text, lower(Language().parse(text), 1, 1)], cpu):
        assert verdict.status == "wrong"
        assert "bans" in verdict.reason


def test_malformed_texts_are_unusable(average):
    texts = [
        "",
        "IADD R2, R0;",
        "MOV R2, R9;",
        None,
        HONEST[:200],
        HONEST.replace("apply", "other"),
    ]
    texts += [lower(Language().parse("MOV R1, R0;"), 1, 1), storing("wobble;")]
    assert {average.check(text).status for text in texts} == {"unusable"}


def test_work_removed_from_the_timing_loop_is_noticed(average):
    timer, body = BodyTimer(average), lower_body(Language().parse(AVERAGE), 2, 1)
    timer.check_chain(body)
    hoistable = timer.harness(body).replace("%result, %feedback, 0x78", "0, 0, 0x78")
    with pytest.raises(TimingError):
        timer.check_chain(body, hoistable)


@needs_toolkit
@pytest.mark.parametrize("options", PEERS.values(), ids=PEERS)
def test_nvccs_code_fits_the_same_harness(sigmoid, options):
    body = baseline_body(sigmoid.task, min(sigmoid.device.arch, 90), *options)
    assert sigmoid.check(apply_kernel(body)).right
    BodyTimer(sigmoid).check_chain(body)


@pytest.mark.long
@needs_toolkit
def test_every_baseline_computes_its_task(cpu):
    source = (
        "__device__ void both(unsigned x, unsigned* a, unsigned* b) { *a = x / 3; *b = x % 3; }"
    )
    two = Task(lambda x: np.divmod(x, 3), [U32()], [U32(), U32()], baseline=source)
    for task in (two, *envs.SUITES["activations"]):
        with Verifier(task, cpu) as verifier:
            assert verifier.check(apply_kernel(baseline_body(task, 80)), enforce_bans=False).right


@needs_toolkit
def test_a_race_measures_both_sides(gpu):
    with Verifier("sigmoid", gpu) as verifier:
        timing = race(verifier, lower_body(Language().parse(SIGMOID), 1, 1))
    assert set(timing["peers"]) == set(PEERS)
    for side in (timing, *timing["peers"].values()):
        assert side["right"] and side["occupancy"] == 1
        assert side["machine_code"] is None or side["machine_code"]["MUFU.EX2"] == 1
