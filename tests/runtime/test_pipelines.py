"""The checking mode finds each kind of pipeline bug, when it is planted in our own main loops."""

import re

import numpy as np
import pytest
import torch

from ptxgym.compiler import Target
from ptxgym.nn_ptx.backend import programs
from ptxgym.ptx_kernels import matmul
from ptxgym.runtime import LaunchError, open_device
from support.agents import Using

FULL = r"mbarrier.try_wait.parity.shared::cta.b64 %has_ended, \[%full\], %parity;"
EMPTY = FULL.replace("%full", r"%full\+\d+")
PASSES = "setp.eq.u32 %has_ended, 0, 0;"
LOAD, READ, REGISTER = "wait for the TMA load", "wgmma or TMA store", "register of a wgmma"
ANY_LOOP = {
    "a stage is released under its wgmma": (r"(wgmma.wait_group\S+) 1", r"\1 2", READ),
    "the sums are read early": (r"(wgmma.wait_group\S+) 0", r"\1 1", f"{REGISTER}|{READ}"),
    "a box is filled under its store": (r"(bulk.wait_group.read) \d", r"\1 9", READ),
}
BUGS = ANY_LOOP | {
    "only the first stage is waited for": (
        FULL,
        PASSES + r" setp.eq.u32 %p, %range_index, 0; @%p \g<0>",
        LOAD,
    ),
    "no wait for an empty stage": (EMPTY, PASSES, f"{LOAD}|{READ}"),
    "too few bytes expected": (r"(expect_tx.*\[%full\]), \d+", r"\1, 16384", LOAD),
}
IN_A_CLUSTER = {
    "a stage is released to its own block alone": (
        r"mapa.shared::cluster.u32 %told, (\S+), %told",
        r"mov.u32 %told, \1",
        f"{LOAD}|{READ}|race",
    ),
    "the blocks do not meet before they start": (
        r"barrier.cluster.arrive\S+\s+barrier.cluster.wait\S+",
        "bar.sync 0;",
        "uninitialised|race",
    ),
    "a box goes to a block that is not there": (r"(%receivers), 3;", r"\1, 7;", "cluster lacks"),
}


def planted(pattern, replacement):
    """A device whose kernels have the bug."""
    device = open_device("cpu", check=True, threads=1, time_limit=60)
    load = device.load
    device.load = lambda text: load(re.sub(pattern, replacement, text))
    return device


def multiply(device, dtype=np.float16, precision="fp16", tile="wgmma-128x128"):
    """With one block or cluster, which comes to reuse every stage and box."""
    a, b = (device.to_device(np.ones(x, dtype)) for x in ((128, 512), (512, 256)))
    return matmul(a, b, precision=precision, tile=tile).numpy()


def compiled(device, monkeypatch, **tiling):
    """The same product, by the compiler's loop."""
    monkeypatch.setattr("ptxgym.compiler.executable.loading.shared_device", lambda _: device)
    monkeypatch.setattr(programs, "target_of", lambda _: Target(90, 2, True, 100 << 10, False))
    torch.compiler.reset()
    agent = Using("tma", box=(1, 128), width=64, parts=1, across=1, alternates=False, **tiling)
    ours = torch.compile(lambda a, b: a @ b, backend="ptxgym", options={"agent": agent})
    return ours(torch.ones(256, 256).half(), torch.ones(256, 192).half())


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_the_hand_written_loop_is_found(bug):
    *change, cause = BUGS[bug]
    with pytest.raises(LaunchError, match=cause):
        multiply(planted(*change))


@pytest.mark.parametrize("bug", ANY_LOOP | IN_A_CLUSTER)
def test_a_bug_in_the_compilers_loop_is_found(monkeypatch, bug):
    *change, cause = (ANY_LOOP | IN_A_CLUSTER)[bug]
    with pytest.raises(LaunchError, match=cause):
        compiled(planted(*change), monkeypatch, cluster=2)


def test_a_block_must_outlive_the_arrivals_from_its_cluster(monkeypatch):
    monkeypatch.setattr("ptxgym.compiler.codegen.rings.Ring.drain", lambda *_: None)
    with pytest.raises(LaunchError, match="a block that has exited"):
        compiled(planted("", ""), monkeypatch, cluster=2)


def test_an_operand_in_registers_is_not_loaded_again_under_its_wgmma():
    with pytest.raises(LaunchError, match=REGISTER):
        multiply(planted(r"(wgmma.wait_group\S+) 0", r"\1 1"), np.float32, "split")


def test_sums_are_not_read_from_other_blocks_before_those_have_met():
    with pytest.raises(LaunchError, match=r"uninitialised|race"):
        multiply(planted(r"barrier.cluster.arrive.aligned;\s+\S+", ""), tile="wgmma-64x64/2")


def test_the_loops_pass_without_a_bug(monkeypatch):
    assert (multiply(planted("", ""), tile="wgmma-128x128x2") == 512).all()
    assert (compiled(planted("", ""), monkeypatch, cluster=2) == 256).all()
