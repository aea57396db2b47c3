"""The checking mode finds each kind of pipeline bug, when it is planted in our own main loops."""

import re

import numpy as np
import pytest

from ptxgym.ptx_kernels import matmul
from ptxgym.ptx_kernels.gemm import tiles_for
from ptxgym.runtime import LaunchError, open_device

FULL = r"mbarrier.try_wait.parity.shared::cta.b64 %p, \[%full\], %parity;"
EMPTY = FULL.replace("%full", r"%full\+8")
PASSES = "setp.eq.u32 %p, 0, 0;"
LOAD, READ, REGISTER = "wait for the TMA load", "wgmma or TMA store", "register of a wgmma"
BUGS = {
    "only the first stage is waited for": (FULL, PASSES + r" @!%adds \g<0>", LOAD),
    "no wait for an empty stage": (EMPTY, PASSES, f"{LOAD}|{READ}"),
    "too few bytes expected": (r"(expect_tx.*\[%full\]), \d+", r"\1, 16384", LOAD),
    "a stage is released under its wgmma": (r"(wgmma.wait_group\S+) 1", r"\1 2", READ),
    "the sums are read early": (r"(wgmma.wait_group\S+) 0", r"\1 1", REGISTER),
    "a box is filled under its store": (r"(bulk.wait_group.read) \d", r"\1 9", READ),
}


def planted(pattern, replacement):
    """A device whose kernels have the bug."""
    device = open_device("cpu", check=True, threads=1, time_limit=60)
    load = device.load
    device.load = lambda text: load(re.sub(pattern, replacement, text))
    return device


def multiply(device, dtype, precision):
    """With one block, which comes to reuse every stage and box."""
    a, b = (device.to_device(np.ones(x, dtype)) for x in ((128, 512), (512, 256)))
    tile = tiles_for(device, precision)[0].name
    return matmul(a, b, precision=precision, tile=tile).numpy()


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_the_persistent_loop_is_found(bug):
    *change, cause = BUGS[bug]
    with pytest.raises(LaunchError, match=cause):
        multiply(planted(*change), np.float16, "fp16")


def test_an_operand_in_registers_is_not_loaded_again_under_its_wgmma():
    with pytest.raises(LaunchError, match=REGISTER):
        multiply(planted(r"(wgmma.wait_group\S+) 0", r"\1 1"), np.float32, "tf32")


def test_the_loop_passes_without_a_bug():
    assert (multiply(planted("", ""), np.float16, "fp16") == 512).all()
