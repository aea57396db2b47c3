"""A kernel whose results are right only because its threads ran in a lucky order is wrong."""

import re
from contextlib import closing

import numpy as np
import pytest

from ptxgym import envs
from ptxgym.envs.checking import races
from ptxgym.grammar import Body
from ptxgym.grammar.lowering import apply_kernel, header
from ptxgym.runtime import TimeLimitError
from ptxgym.runtime.isolated import Guarded, Isolated
from support.kernels import line_of

BLOCKS = 40
TASK = envs.KernelTask(
    lambda x: x[:, :1] + 0 * x, {"x": "m n"}, {"y": "m n"}, {"m": BLOCKS, "n": 64}, fixed=["n"]
)
STORE = "@%first ld.global.b32 %v, [%x]; @%first st.shared.b32 [s], %v; // write"
COPY = "@%first cp.async.ca.shared.global [s], [%x], 4; // write\ncp.async.commit_group;"
IN_LAST_BLOCK = f"setp.eq.u32 %p, %b, {BLOCKS - 1}; @!%p bar.sync 0;"


def broadcast(middle):
    """Thread 0 hands its row's first element to the block's two warps."""
    return f"""// grid: {BLOCKS}, block: 64
{header(80)}.visible .entry kernel(.param .u64 x, .param .u64 y) {{
    .shared .align 16 .b8 s[4];
    .reg .b32 %t, %b, %v; .reg .b64 %x, %y; .reg .pred %first, %p;
    ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
    mad.wide.u32 %x, %b, 256, %x; mad.wide.u32 %y, %b, 256, %y; mad.wide.u32 %y, %t, 4, %y;
    setp.eq.u32 %first, %t, 0;
    {middle}
    ld.shared.b32 %v, [s]; // read
    st.global.b32 [%y], %v;
}}"""


@pytest.fixture(scope="module")
def verifier(device):
    with closing(envs.KernelVerifier(TASK, device)) as verifier:
        yield verifier


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (STORE, "no barrier lies between"),
        (f"{STORE}\n{IN_LAST_BLOCK}", rf"block \({BLOCKS - 1}, 0, 0\).*no barrier"),
        (f"{COPY} bar.sync 0;", "does not wait for the cp.async"),
        (f"{COPY} cp.async.wait_all;", "no barrier lies between"),
    ],
    ids=["barrier", "barrier in one block", "wait", "barrier after the wait"],
)
def test_a_missing_barrier_or_wait_is_wrong_with_its_lines_and_threads(verifier, middle, cause):
    verdict = verifier.check(ptx := broadcast(middle))
    assert verdict.status == "wrong" and re.search(cause, verdict.reason)
    assert f"line {line_of(ptx, '// read')}, block" in verdict.reason
    assert f"thread (0, 0, 0) at line {line_of(ptx, '// write')}" in verdict.reason
    assert "`ld.shared.b32 %v, [s];" in verdict.reason


@pytest.mark.parametrize("middle", [f"{STORE}\n", f"{COPY} cp.async.wait_all;"])
def test_a_sound_kernel_is_right_and_says_that_it_has_no_race(verifier, middle):
    assert str(verifier.check(broadcast(f"{middle} bar.sync 0;"))).endswith(
        "no race in global or shared memory"
    )


def test_a_kernel_in_our_language_is_checked_too(verifier):
    text = """SHARED S0[64]; FOR.GRID I0, m { FOR.THREAD I1, 64 {
        LDG R0, x[I0, I1]; STS S0[I1], R0; BAR; LDS R1, S0[0]; STG y[I0, I1], R1; } }"""
    assert verifier.check(text).right
    assert "shared-memory race" in verifier.check(text.replace("BAR;", "")).reason


def test_a_grid_that_takes_too_long_is_sampled(verifier, monkeypatch):
    try_blocks = Isolated.try_blocks

    def too_slow_for_all(worker, launches, blocks=()):
        if not blocks:
            raise TimeLimitError("kernel", 1)
        try_blocks(worker, launches, blocks)

    monkeypatch.setattr(Isolated, "try_blocks", too_slow_for_all)
    monkeypatch.setattr(races, "_RANDOM_BLOCKS", 0)
    assert "no barrier" in verifier.check(broadcast(f"{STORE}\n{IN_LAST_BLOCK}")).reason
    unsampled = broadcast(f"{STORE}\n{IN_LAST_BLOCK}".replace(str(BLOCKS - 1), "7"))
    checker = races.RaceChecker(60)
    with closing(checker):
        checker.load(unsampled, "kernel")
        checker.launch(arrays(), BLOCKS, 64)
    assert checker.finding == f"no race within 2 of the {BLOCKS} blocks"


def arrays():
    return [Guarded(x) for x in np.zeros((2, BLOCKS * 64), np.float32)]


def test_what_only_a_gpu_takes_is_said_to_be_unchecked(verifier, monkeypatch):
    sound = broadcast(f"{STORE}\nbar.sync 0;")
    electing = "{ .reg .pred %elected; elect.sync _|%elected, -1; } bar.sync 0;"
    for_hopper = sound.replace(header(80), header(90, "8.0")).replace("bar.sync 0;", electing)
    if verifier.device.arch < 90 or not verifier.device.is_gpu:  # Stand in for Hopper.
        load = verifier.worker.load
        monkeypatch.setattr(verifier.worker, "load", lambda _, entry: load(sound, entry))
    verdict = verifier.check(for_hopper)
    assert verdict.right and re.search("NOT checked for races.*elect", str(verdict))
    assert verdict.as_json()["evidence_details"]["races"].startswith("NOT checked")


def test_an_elementwise_module_is_checked_too(device):
    text = """.shared .b32 s; .reg .b32 %t; .reg .pred %p;
        mov.u32 %t, %tid.x; setp.eq.u32 %p, %t, 0; @%p st.shared.b32 [s], 1;
        ld.shared.b32 %t, [s]; xor.b32 %out0, %in0, %t;"""
    task = envs.Task(lambda x: x ^ 1, [envs.U32()], [envs.U32()])
    (verdict,) = envs.score(task, [apply_kernel(Body(text, 1, 1, header(75)))], device)
    assert verdict.status == "wrong" and "no barrier lies between" in verdict.reason
