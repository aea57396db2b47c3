"""The CPU device finds a kernel's bugs, says where they are, and works again afterwards."""

import _thread
import threading

import numpy as np
import pytest

from ptxgym.runtime import LaunchError, PtxError, TimeLimitError, open_device
from support.kernels import HEADER, line_of, module, run

TILE = ".shared .align 16 .b8 tile[256]; mov.u32 %r2, tile; mad.lo.u32 %r3, %t, 4, %r2;\n"
NEIGHBOUR = "xor.b32 %r4, %r3, {};"
FILL = TILE + "st.shared.u32 [%r3], %t;\n"
COPY = TILE + "cp.async.ca.shared.global [%r3], [%mine], 4; cp.async.commit_group;\n"


@pytest.fixture(scope="module")
def fast():
    return open_device("cpu", time_limit=60)


def fails(device, body, cause, before="", **shape):
    with pytest.raises(LaunchError, match=cause) as caught:
        run(device, body, before, **shape)
    assert caught.value.line == line_of(module(body, before), "// here")
    assert f"line {caught.value.line}, block {caught.value.block}, thread" in str(caught.value)
    assert run(device, "st.global.u32 [%mine], %i;", grid=2).tolist() == list(range(64))
    return caught.value


def test_an_overrun_names_its_line_block_and_thread(fast):
    error = fails(
        fast, "st.global.u32 [%mine], 1; // here", "out of bounds", grid=3, block=64, size=191
    )
    assert (error.block, error.thread) == ((2, 0, 0), (63, 0, 0))
    assert "offset 764 in an argument of 764 bytes" in str(error)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("ld.global.u32 %r2, [%mine]; ld.global.u32 %r2, [%mine+-4];", "out of bounds"),
        ("ld.global.u32 %r2, [%out+256];", "out of bounds"),
        ("ld.u32 %r2, [0];", "out of bounds"),
        ("mov.u64 %rd0, -4; ld.global.u32 %r2, [%rd0];", "out of bounds"),
        ("atom.global.add.u32 %r2, [%mine+4], 1;", "out of bounds"),
        ("ld.global.u32 %r2, [%mine+2];", "misaligned"),
        ("st.global.v2.u32 [%mine], {%t, %t};", "misaligned"),
        (TILE + "st.shared.u32 [%r3+4], %t;", "out of bounds.*256 bytes of shared"),
        (TILE + "st.shared.u32 [%r3+-4], %t;", "out of bounds.*offset -4"),
        (TILE + "st.shared.u32 [%r3+1], %t;", "misaligned"),
        (TILE + "cp.async.ca.shared.global [%r3], [%mine+4], 4, 1;", "out of bounds"),
        (".local .u32 own[2]; st.local.u32 [own+8], 1;", "out of bounds.*local"),
        (TILE + "cvta.shared.u64 %rd0, tile; st.global.u32 [%rd0], 1;", "out of bounds"),
        ("setp.eq.u32 %p0, %t, 40; @%p0 trap;", "trap"),
        ("bar.sync 16;", "below 16"),
        ("bar.sync 1, 96;", "deadlock"),
        ("L: .branchtargets M; M:\nbrx.idx 1, L;", "no such target"),
    ],
)
def test_faults(fast, body, cause):
    fails(fast, body + " // here", cause, block=64)


def test_a_freed_array_and_a_constant_cannot_be_written(fast):
    pointer = fast.zeros(64).pointer
    with pytest.raises(LaunchError, match="out of bounds"):
        fast.load(module("st.global.u32 [%mine], 1;")).kernel("k")(pointer, grid=1, block=1)
    fails(fast, "cvta.const.u64 %rd0, c; st.u32 [%rd0], 1; // here", "read-only", ".const .u32 c;")


def test_endless_recursion_overflows_its_stack(fast):
    fails(fast, "call f;", "local memory", ".func f() { call f; } // here\n", block=1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (TILE + "ld.shared.u32 %r4, [%r3];", "uninitialised"),
        (TILE + "st.shared.u8 [%r3], 1; ld.shared.u16 %r4, [%r3];", "uninitialised"),
        (TILE + "atom.shared.add.u32 %r4, [%r3], 1;", "uninitialised"),
        (TILE + "st.shared.u32 [%r2], %t;", "race"),
        (FILL + NEIGHBOUR.format(4) + "ld.shared.u32 %r5, [%r4];", "race"),
        (FILL + "bar.warp.sync -1; membar.cta; ld.shared.u32 %r5, [%r2];", "race"),
        (
            FILL
            + "bar.sync 0; ld.shared.u32 %r5, [%r2+252]; bar.warp.sync -1; st.shared.u32 [%r3], 7;",
            "race",
        ),
        (FILL + "bar.sync 0; ld.shared.u32 %r5, [%r3]; red.shared.add.u32 [%r2], 1;", "race"),
        (
            TILE
            + "setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [%r2], 0; red.shared.add.u32 [%r2], 1;",
            "race.* a write by",
        ),
        (COPY + "bar.sync 0; ld.shared.u32 %r5, [%r3];", "does not wait for the cp.async"),
        (COPY + "cp.async.wait_group 1; ld.shared.u32 %r5, [%r3];", "cp.async"),
        (COPY + "cp.async.wait_all;" + NEIGHBOUR.format(4) + "ld.shared.u32 %r5, [%r4];", "race"),
        ("setp.lt.u32 %p0, %t, 16; @%p0 bar.sync 0;", "not all threads reach"),
        ("setp.lt.u32 %p0, %t, 32; @%p0 ret;\nbar.sync 0;", "not all threads reach"),
        ("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0;\n@!%p0 bar.sync 0;", "not all threads reach"),
    ],
)
def test_the_checking_mode_reports(cpu, fast, body, cause):
    fails(cpu, body + " // here", cause, block=64)
    run(fast, body, block=64)


@pytest.mark.parametrize(
    "body",
    [
        FILL + "bar.sync 0;" + NEIGHBOUR.format(128) + "ld.shared.u32 %r5, [%r4];",
        FILL + "bar.warp.sync -1;" + NEIGHBOUR.format(4) + "ld.shared.u32 %r5, [%r4];",
        FILL + "bar.sync 0; red.shared.add.u32 [%r2], 1; bar.sync 0; ld.shared.u32 %r5, [%r2];",
        TILE + "st.shared.u32 [%r2], 1; bar.sync 0; ld.shared.u32 %r5, [%r2];",
        COPY + "cp.async.wait_group 0; bar.sync 0; ld.shared.u32 %r5, [%r2];",
        # A flag behind a fence hands data from the last thread to the first.
        FILL
        + """bar.sync 0; setp.eq.u32 %p0, %t, 63; setp.ne.u32 %p1, %t, 0;
        @%p0 st.shared.u32 [tile+4], 9; @%p0 membar.cta; @%p0 st.volatile.shared.u32 [tile], 1;
        @%p1 ret;
        L: ld.volatile.shared.u32 %r5, [tile]; setp.eq.u32 %p2, %r5, 0; @%p2 bra L;
        ld.shared.u32 %r5, [tile+4];""",
    ],
)
def test_the_checking_mode_passes_sound_kernels(cpu, body):
    assert run(cpu, body + "st.global.u32 [%mine], 5;", block=64, grid=2)[0] == 5


SECOND = "setp.ge.u32 %p0, %i, 64; setp.lt.u32 %p1, %i, 64;\n"  # %p0 holds in the second block
UPDATE = """ld.global.u32 %r2, [%out]; add.u32 %r3, %r2, 1;
    setp.lt.u32 %p0, %i, {}; @%p0 st.global.u32 [%out], %r3;""".replace("\n", "")
# The second block reads the word before it has seen the first one's flag, and stores it afterwards.
EARLY_UPDATE = """setp.eq.u32 %p1, %i, 0; @%p1 st.global.u32 [%out+4], 5; membar.gl;
    @%p1 st.volatile.global.u32 [%out], 1; setp.eq.u32 %p0, %i, 64; ld.global.u32 %r2, [%out+4];
    ld.volatile.global.u32 %r4, [%out]; setp.eq.and.u32 %p0, %r4, 1, %p0; add.u32 %r3, %r2, 1;
    @%p0 st.global.u32 [%out+4], %r3;""".replace("\n", "")
HAND_OVER = (
    SECOND
    + """@%p1 st.global.u32 [%mine+4], %i; bar.sync 0; setp.eq.u32 %p2, %t, 0;
    @!%p2 bra WAITED; @%p0 bra WAIT; membar.gl; st.volatile.global.u32 [%out], 1; bra WAITED;
    WAIT: ld.volatile.global.u32 %r2, [%out]; setp.ne.u32 %p3, %r2, 1; @%p3 bra WAIT;
    WAITED: bar.sync 1;
    @%p0 ld.global.u32 %r2, [%mine+-252];"""
)


@pytest.mark.parametrize(
    "body",
    [
        "st.global.u32 [%out], %i;",
        "st.global.u32 [%out], %r0;",
        "st.global.u8 [%out+1], %t;",
        "ld.global.u32 %r2, [%out]; bar.sync 0; st.global.u32 [%mine], 1;",
        "st.global.u32 [%mine], 1; xor.b64 %rd0, %mine, 128; ld.global.u32 %r2, [%rd0];",
        "st.global.u32 [%mine], 0; bar.sync 0; red.global.add.u32 [%out], 1;",
        UPDATE.format(2),
        UPDATE.format(1) + "st.global.u32 [%mine+4], %r2;",
        UPDATE.format(1) + "@!%p0 st.global.u32 [%mine], %r2;",
        EARLY_UPDATE,
        HAND_OVER.replace("membar.gl;", ""),
        HAND_OVER.replace("bar.sync 0;", ""),
        HAND_OVER.replace("bar.sync 1;", ""),
    ],
)
def test_the_checking_mode_finds_races_in_global_memory(cpu, body):
    cause = r"global-memory race.* by block \(\d, 0, 0\), thread .* at line \d"
    fails(cpu, body + " // here", cause, block=64, grid=2)


@pytest.mark.parametrize(
    "body",
    [
        HAND_OVER,
        UPDATE.format(1),
        UPDATE.format(1) + "@%p0 st.global.u32 [%out+4], %r2;",
        "red.global.add.u32 [%out], 1;",
        "ld.global.u32 %r2, [%out]; mov.b32 %r3, %r2; atom.global.cas.b32 %r4, [%out], %r3, 9;",
        "cvt.u64.u32 %rd0, %i; add.u64 %rd0, %rd0, %out; st.global.u8 [%rd0], %t;",
        "st.global.u32 [%mine], 1; bar.sync 0; xor.b64 %rd0, %mine, 128; ld.u32 %r2, [%rd0];",
    ],
)
def test_the_checking_mode_passes_ordered_accesses_to_global_memory(cpu, body):
    assert (run(cpu, body, block=64, grid=2, fill=0) != 0).any()


def test_the_checking_mode_finds_a_read_of_global_memory_that_nothing_wrote(cpu):
    kernel = cpu.load(module("ld.global.u32 %r2, [%mine];")).kernel("k")
    (array := cpu.empty(32))[:31].write(1)
    kernel(array, grid=1, block=31)
    with pytest.raises(LaunchError, match=r"thread \(31, 0, 0\): read of uninitialised global"):
        kernel(array, grid=1, block=32)


ENDLESS = [
    ("L: bra L;", 4),
    ("L: ld.volatile.global.u32 %r2, [%out]; bar.sync 0; bra L;", 4),
    ("", (2**31 - 1, 65535)),
]


@pytest.mark.parametrize(("body", "grid"), ENDLESS)
def test_a_time_limit_stops_an_endless_kernel(body, grid):
    device = open_device("cpu", time_limit=0.2)
    with pytest.raises(TimeLimitError, match=r"0\.2 s"):
        run(device, body, grid=grid, size=1)
    assert run(device, "st.global.u32 [%mine], 3;", block=1) == [3]


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_an_endless_kernel(threads):
    device = open_device("cpu", threads=threads, time_limit=60)
    kernel = device.load(module("L: bra L;")).kernel("k")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        kernel(0, grid=8, block=32)
    got = run(device, "st.global.u32 [%mine], %i;", grid=4000, block=64)
    np.testing.assert_array_equal(got, np.arange(256000))


@pytest.mark.parametrize(
    ("instruction", "cause"),
    [
        ("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%rd0}, {%rd0};", "mma.sync"),
        ("tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%rd0, {%r0}];", "tex.1d"),
        ("add.wobble.u32 %r2, %r2, 1;", r"\.wobble"),
        ("add.u32 %r2, %r2;", "3 operands"),
        ("add.u32 %r2, %r99, 1;", "%r99 is not declared"),
        ("add.u32 %r2, %rd0, 1;", "64 bits"),
        ("add.f32 %r2, %r2, 1;", "not a .f32"),
        ("mov.u32 %r2, %envreg3;", "%envreg3"),
        ("bra nowhere;", "not a label"),
        ("call missing;", "missing is not a function"),
        ("@%r2 ret;", "guard"),
        ("ld.param.u64 %rd0, [out+8];", "outside the kernel's parameters"),
        ("ret; wobble;", "wobble"),
    ],
)
def test_what_it_cannot_run_is_refused_at_load(cpu, instruction, cause):
    text = module(instruction + " // here")
    with pytest.raises(PtxError, match=cause) as caught:
        cpu.load(text)
    assert caught.value.line == line_of(text, "// here")


def test_a_function_that_nothing_calls_is_checked_too(cpu):
    with pytest.raises(PtxError, match="line 4: wobble"):
        cpu.load(HEADER + ".func unused() { wobble; }")


def test_calls_that_multiply_without_end_are_refused(cpu, monkeypatch):
    monkeypatch.setattr("ptxgym.runtime.cpu.compiler.flatten.MAX_STEPS", 5000)
    functions = "".join(f".func f{n + 1}() {{ call f{n}; call f{n}; }}\n" for n in range(40))
    with pytest.raises(PtxError, match="5,000 instructions"):
        cpu.load(module("call f40;", ".func f0() { ret; }\n" + functions))


@pytest.mark.parametrize("access", ["ld.global.u32 %r{}, {};", "st.global.u32 {1}, %r{0};"])
def test_a_fault_in_a_run_of_accesses_names_its_own_line(cpu, access):
    lines = [access.format(2 + n, f"[%mine+{128 * n}]") for n in range(4)]
    body = "mov.b32 %r2, 0;\n" + "\n".join(lines)
    with pytest.raises(LaunchError, match=f"line {line_of(module(body), lines[2])}\\b"):
        run(cpu, body, size=64)
